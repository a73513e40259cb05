"""The products by groups in tokamax's kernels, which promise nothing of rows in no group."""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core.alignment import padded_to_multiple
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled
from npujax._dispatch import gpu

# The kernels copy whole tiles, which are up to this long on either side.
_ALIGNMENT = 64


def declines(lhs: jax.Array, rhs: jax.Array, *others: Any, **options: Any) -> str | None:
    """For either pass."""
    return gpu.why_no_tokamax(lhs.dtype) or beyond_its_kernels(lhs, rhs)


def beyond_its_kernels(lhs: jax.Array, rhs: jax.Array) -> str | None:
    """The limits of the card's kernels, which the same product does not have in XLA's form."""
    if any(width % _ALIGNMENT != 0 for width in (lhs.shape[1], *rhs.shape[1:])):
        return f"takes only widths that are multiples of {_ALIGNMENT}"
    return None


def rows(
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    bias: jax.Array | None,
    *,
    transposed: bool,
    precision: Any,
) -> jax.Array:
    tokamax_ops = gpu.tokamax_ops()
    groups = segments(sizes, len(lhs))
    dtype = lhs.dtype if bias is None else bias.dtype  # The bias is added before the rounding.
    matrices = rhs.mT if transposed else rhs
    padded = tokamax_ops.rows_product(_in_whole_tiles(lhs), matrices, groups.lengths, dtype)
    out = padded[: len(lhs)]
    if bias is not None:
        group_of_row = groups.of(jnp.arange(len(lhs), dtype=jnp.int32))
        out += bias.at[group_of_row].get(mode="clip")
    out = spoiled(_zero_past_groups(out, groups.lengths), groups.bad_rows(len(lhs)))
    return out.astype(lhs.dtype)


def outer(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, precision: Any) -> jax.Array:
    tokamax_ops = gpu.tokamax_ops()
    _, lengths, is_bad = segments(sizes, len(lhs))
    # The kernel masks rows by multiplying them, which a NaN would survive.
    lhs, rhs = (_in_whole_tiles(_zero_past_groups(matrix, lengths)) for matrix in (lhs, rhs))
    return spoiled(tokamax_ops.outer_product(lhs, rhs, lengths), is_bad)


def _zero_past_groups(matrix: jax.Array, lengths: jax.Array) -> jax.Array:
    is_in_a_group = jnp.arange(len(matrix), dtype=jnp.int32) < lengths.sum(dtype=jnp.int32)
    return jnp.where(is_in_a_group[:, None], matrix, 0)


def _in_whole_tiles(matrix: jax.Array) -> jax.Array:
    return padded_to_multiple(matrix, 0, _ALIGNMENT)
