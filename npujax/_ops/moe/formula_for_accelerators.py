"""`combine_backward` as a gather. The formula's scatter needs a float32 copy of all the rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._ops.moe import formula

_STRIPS = 16


def declines(
    grad: jax.Array, rows: Any, positions: jax.Array, *_: Any, row_count: Any
) -> str | None:
    sizes = *grad.shape, *positions.shape, row_count
    return None if checks.is_static(*sizes) and 0 not in sizes else "needs static sizes above 0"


def combine_backward(
    grad: jax.Array,
    rows: jax.Array | None,
    positions: jax.Array,
    probs: jax.Array | None,
    *,
    row_count: int,
) -> tuple[jax.Array, jax.Array | None]:
    tokens, k = positions.shape
    # The one copy that reads each row, or a number past the last copy if none does.
    copies = jnp.arange(tokens * k, dtype=jnp.int32)
    no_copy = jnp.full(row_count, tokens * k, jnp.int32)
    copy_of_row = no_copy.at[positions.ravel()].min(
        copies, mode="drop", wrap_negative_indices=False
    )
    weights = None if probs is None else probs.ravel().at[copy_of_row].get(mode="clip")[:, None]
    drows = formula.combine_forward(grad, (copy_of_row // k)[:, None], weights)

    # Routing reads no row twice. A caller who does gets the scatter, a strip of columns at a time.
    rows_read = jnp.sum(copy_of_row < tokens * k, dtype=jnp.int32)
    readings = jnp.sum((positions >= 0) & (positions < row_count), dtype=jnp.int32)
    strip_width = -(-grad.shape[1] // _STRIPS)

    def scatter_strip(strip: jax.Array, drows: jax.Array) -> jax.Array:
        # The last strip may overlap the one before, whose columns it then writes again.
        columns = lax.dynamic_slice_in_dim(grad, strip * strip_width, strip_width, 1)
        sums = formula.scattered(columns, positions, probs, row_count)
        return lax.dynamic_update_slice_in_dim(drows, sums, strip * strip_width, 1)

    strips = jnp.where(readings > rows_read, _STRIPS, 0)
    drows = lax.fori_loop(0, strips, scatter_strip, drows)
    return drows, formula.probs_gradient(grad, rows, positions, probs)
