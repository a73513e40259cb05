"""The product of quantized operands in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._ops.quantization.blocks import spread
from npujax._ops.quantization.formula import INT8

EXACT_TERMS = 2**17 - 1  # int32 holds every sum of so many products of int8 by int8.

Multiply = Callable[[jax.Array, jax.Array], jax.Array]


def _matmul(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    summed_in = jnp.int32 if lhs.dtype == INT8 else checks.compute_dtype(lhs)
    if rhs.ndim > 2:
        rank = max(lhs.ndim, rhs.ndim)
        lhs, rhs = (jnp.expand_dims(a, range(rank - a.ndim)) for a in (lhs, rhs))
        return jnp.matmul(lhs, rhs, precision="highest", preferred_element_type=summed_in)
    axes = ((lhs.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(lhs, rhs, axes, "highest", preferred_element_type=summed_in)


def dense_product(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: jax.Array | None,
    rhs_scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    dtype: Any,
    group_size: int | None = None,
    multiply: Multiply = _matmul,
) -> jax.Array:
    """The scales have their operands' ranks. `multiply` sums int8 by int8 in int32.

    A row of `rhs_scale` serves `group_size` rows of `rhs`, unless it is the only one.
    """
    wide = checks.compute_dtype(lhs, rhs, lhs_scale, rhs_scale)
    # A scale that is the same along the summed axis waits until after the sum, which may be exact.
    after = []
    if lhs_scale is not None and lhs_scale.shape[-1] == 1:
        after.append(lhs_scale)
    elif lhs_scale is not None:
        lhs = lhs.astype(wide) * lhs_scale.astype(wide)
    if rhs_scale is not None and rhs_scale.shape[-2] == 1:
        after.append(rhs_scale)
    elif rhs_scale is not None:
        block = *[None] * (rhs.ndim - 2), group_size, None
        rhs = rhs.astype(wide) * spread(rhs_scale.astype(wide), block, rhs.shape)

    if lhs.dtype == rhs.dtype == INT8:
        sums = _exact_sums(multiply, lhs, rhs, dtype)
    else:  # Every float dtype holds each int8 and float8 value exactly.
        floats = {operand.dtype for operand in (lhs, rhs) if operand.dtype in checks.FLOATS}
        common = floats.pop() if len(floats) == 1 else wide
        sums = multiply(lhs.astype(common), rhs.astype(common))
    for scale in after:
        sums = sums.astype(wide) * spread(scale, None, sums.shape).astype(wide)
    if bias is not None:
        wide = checks.compute_dtype(sums, bias)
        sums = sums.astype(wide) + spread(bias, None, sums.shape).astype(wide)
    return sums.astype(dtype)


def _exact_sums(multiply: Multiply, lhs: jax.Array, rhs: jax.Array, dtype: Any) -> jax.Array:
    """Sums that int32 may not hold are rounded to floats or, for a `dtype` of int32, clamped."""
    inner = lhs.shape[-1]
    if not checks.is_static(inner) or inner <= EXACT_TERMS:
        return multiply(lhs, rhs)
    runs = [slice(start, start + EXACT_TERMS) for start in range(0, inner, EXACT_TERMS)]
    parts = jnp.stack([multiply(lhs[..., run], rhs[..., run, :]) for run in runs])
    # The sum is `high * 2**16 + low`, and neither half overflows.
    low = (parts & 0xFFFF).sum(0, dtype=jnp.int32)
    high, low = (parts >> 16).sum(0, dtype=jnp.int32) + (low >> 16), low & 0xFFFF
    if dtype != jnp.int32:
        wide = dtype if dtype == np.float64 else jnp.float32
        return high.astype(wide) * 2**16 + low.astype(wide)
    limits = jnp.iinfo(jnp.int32)
    fits = (high >= -(2**15)) & (high < 2**15)
    return jnp.where(fits, (high << 16) | low, jnp.where(high < 0, limits.min, limits.max))
