"""Quantizing in plain JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._ops.quantization.blocks import Block, largest_in_each, spread

INT8 = np.dtype(np.int8)
LARGEST = {INT8: 127, np.dtype(jnp.float8_e4m3fn): 448, np.dtype(jnp.float8_e5m2): 57344}


def quantize(
    x: jax.Array, scale: jax.Array | None, *, dtype: np.dtype, block: Block, rule: str
) -> tuple[jax.Array, jax.Array]:
    wide = x.astype(checks.compute_dtype(x))
    if scale is None:
        scale = _scale(largest_in_each(jnp.abs(wide), block), LARGEST[dtype], rule)
    scale = scale.astype(wide.dtype)
    divisor = spread(scale, block, x.shape)
    ratio = lax.stop_gradient(jnp.where(divisor == 0, 0, divide(wide, divisor)))
    return saturated(ratio, dtype), scale


def saturated(values: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounded to nearest with ties to even, and clamped. As an integer, NaN is 0."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return jnp.clip(values, -LARGEST[dtype], LARGEST[dtype]).astype(dtype)
    # XLA's conversion clamps, and makes NaN 0.
    return jnp.rint(values).astype(dtype)


def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA would multiply by the reciprocal of what is broadcast, which moves the ties."""
    return a / lax.optimization_barrier(jnp.broadcast_to(b, a.shape))


def _scale(largest: jax.Array, most: int, rule: str) -> jax.Array:
    exact = divide(largest, jnp.array(most, largest.dtype))
    if rule == "max":
        return exact
    # `frexp` gives a mantissa from 0.5 to 1. A logarithm could round to the next whole number.
    if rule == "floor":
        exponent = jnp.frexp(lax.stop_gradient(largest))[1] - math.frexp(most)[1]
    else:
        mantissa, exponent = jnp.frexp(lax.stop_gradient(exact))
        exponent -= (mantissa == 0.5).astype(exponent.dtype)
    power = _power_of_two(exponent, largest.dtype)
    return jnp.where(jnp.isfinite(exact) & (exact > 0), power, lax.stop_gradient(exact))


def _power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """At least the smallest normal number."""
    info = jnp.finfo(dtype)
    biased = jnp.maximum(exponent - info.minexp + 1, 1).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)
