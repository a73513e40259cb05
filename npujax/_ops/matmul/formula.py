"""`linear`'s three products in plain JAX."""

from collections.abc import Callable
from functools import partial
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
    """With `widens`, a CPU converts the operands to float32 first. No other platform does."""
    results = []
    for (left, right, bias), how in zip(all_operands, products, strict=True):
        multiply = partial(product, summed=how.summed, precision=how.precision, spec=how.spec)
        if widens:
            # This is not a form of the pass, so that `jax.checkpoint`'s policies see the product.
            in_float32 = partial(_in_float32, multiply)
            out = lax.platform_dependent(left, right, cpu=in_float32, default=multiply)
        else:
            out = multiply(left, right)
        if bias is not None:
            out += broadcast_param_like(bias.astype(out.dtype), out)
        results.append(out.astype(how.dtype))
    return results


def _in_float32(multiply: Callable[..., jax.Array], left: jax.Array, right: jax.Array) -> jax.Array:
    return multiply(left.astype(jnp.float32), right.astype(jnp.float32))
