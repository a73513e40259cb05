"""`linear`'s three products in plain JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.products import Axes, product
from npujax._core.sharding import broadcast_param_like


class Product(NamedTuple):
    summed: Axes
    precision: lax.PrecisionLike
    spec: tuple  # The result's sharding.
    dtype: Any  # The result's.


def linear_product(
    left: jax.Array, right: jax.Array, bias: jax.Array | None, *, how: Product, widens: bool = False
) -> jax.Array:
    if widens:
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    out = product(left, right, how.summed, how.precision, spec=how.spec)
    if bias is not None:
        out += broadcast_param_like(bias.astype(checks.compute_dtype(left)), out)
    return out.astype(how.dtype)
