"""`quantized_matmul` with `group_sizes`, through `grouped_matmul`."""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.segments import segments
from npujax._ops.grouped.api import grouped_matmul
from npujax._ops.quantization import formula

_EXACT_TERMS = 1024  # float32 holds every sum of so many products of int8 by int8.


def product(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: jax.Array | None,
    rhs_scale: jax.Array | None,
    bias: jax.Array | None,
    group_sizes: jax.Array,
    dtype: Any,
) -> jax.Array:
    rows, groups = lhs.shape[0], rhs.shape[0]
    if groups == 0:
        return jnp.zeros((rows, rhs.shape[2]), dtype)
    group = segments(group_sizes, rows).of(jnp.arange(rows, dtype=jnp.int32))

    def for_each_row(of_groups: jax.Array) -> jax.Array:
        """From `[G, 1, N]`, where `G` may be 1."""
        wide = of_groups[:, 0].astype(checks.compute_dtype(of_groups))  # For its gradient's sum.
        return wide.at[group].get(mode="clip")

    def multiply(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        if lhs.dtype != formula.INT8:
            return in_floats(lhs, rhs)
        starts = range(0, max(lhs.shape[1], 1), _EXACT_TERMS)
        parts = [slice(start, start + _EXACT_TERMS) for start in starts]
        sums = [in_floats(lhs[:, part], rhs[:, part]).astype(jnp.int32) for part in parts]
        return sum(sums[1:], sums[0])

    def in_floats(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        wide = checks.compute_dtype(lhs)
        return grouped_matmul(lhs.astype(wide), rhs.astype(wide), group_sizes, precision="highest")

    # Rows that are in no group may hold NaN, and so may their scales.
    is_in_a_group = (group < groups)[:, None]
    if lhs_scale is not None:
        lhs_scale = jnp.where(is_in_a_group, lhs_scale, 0)
    sums = formula.scaled_product(multiply, lhs, rhs, lhs_scale, rhs_scale, for_each_row)
    out = formula.rounded(sums, None if bias is None else for_each_row(bias[:, None]), dtype)
    return jnp.where(is_in_a_group, out, 0)
