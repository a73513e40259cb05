"""`linear`'s three products in plain JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.products import Axes, product
from npujax._core.sharding import broadcast_param_like


class Product(NamedTuple):
    summed: Axes
    precision: lax.PrecisionLike
    spec: tuple  # The result's sharding.
    dtype: Any  # The result's.


class Operands(NamedTuple):
    left: jax.Array
    right: jax.Array
    bias: jax.Array | None = None


def linear_products(
    *all_operands: Operands, products: tuple[Product, ...], widens: bool
) -> list[jax.Array]:
    results = []
    for (left, right, bias), how in zip(all_operands, products, strict=True):
        if widens:
            left, right = left.astype(jnp.float32), right.astype(jnp.float32)
        out = product(left, right, how.summed, how.precision, spec=how.spec)
        if bias is not None:
            out += broadcast_param_like(bias.astype(out.dtype), out)
        results.append(out.astype(how.dtype))
    return results
