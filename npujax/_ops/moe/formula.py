"""The passes of MoE routing in plain JAX. `positions` and `probs` are `[T, k]`."""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.spoiling import spoiled


def sort_copies(expert_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which copy each row of the result is, and its inverse. Traced negative ids sort last."""
    ids = expert_ids.ravel()
    copies = jnp.arange(ids.shape[0], dtype=jnp.int32)
    _, order = jax.lax.sort_key_val(ids.astype(jnp.uint32), copies, is_stable=True)
    return order, jnp.zeros_like(order).at[order].set(copies, unique_indices=True)


def _rows_at(rows: jax.Array, positions: jax.Array) -> jax.Array:
    """`[T, k, H]`, and zero where there is no such row."""
    if rows.shape[0] == 0:
        return jnp.zeros((*positions.shape, rows.shape[1]), rows.dtype)
    return rows.at[positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _only_of_rows(values: jax.Array, positions: jax.Array, rows: Any) -> jax.Array:
    """Zero for a position past the last row, and NaN for a negative one."""
    return spoiled(jnp.where(positions < rows, values, 0), positions < 0)


def combine_forward(rows: jax.Array, positions: jax.Array, probs: jax.Array | None) -> jax.Array:
    if probs is None and positions.shape[1] == 1:
        return jnp.where(positions < 0, jnp.nan, _rows_at(rows, positions)[:, 0])
    terms = _rows_at(rows, positions).astype(checks.compute_dtype(rows, probs))
    if probs is None:
        return spoiled(terms.sum(1), (positions < 0).any(1)).astype(rows.dtype)
    terms *= _only_of_rows(probs, positions, rows.shape[0]).astype(terms.dtype)[..., None]
    return terms.sum(1).astype(rows.dtype)


def combine_backward(
    grad: jax.Array,
    rows: jax.Array | None,
    positions: jax.Array,
    probs: jax.Array | None,
    *,
    row_count: Any,
) -> tuple[jax.Array, jax.Array | None]:
    """The gradients of `rows` and `probs`. Only the second reads `rows`."""
    drows = scattered(grad, positions, probs, row_count)
    return drows, probs_gradient(grad, rows, positions, probs)


def scattered(
    grad: jax.Array, positions: jax.Array, probs: jax.Array | None, row_count: Any
) -> jax.Array:
    wide = grad.astype(checks.compute_dtype(grad, probs))[:, None, :]
    terms = jnp.broadcast_to(wide, (*positions.shape, grad.shape[1]))
    if probs is not None:
        terms *= probs.astype(wide.dtype)[..., None]
    sums = jnp.zeros((row_count, grad.shape[1]), wide.dtype)
    sums = sums.at[positions].add(terms, mode="drop", wrap_negative_indices=False)
    return sums.astype(grad.dtype)


def probs_gradient(
    grad: jax.Array, rows: jax.Array | None, positions: jax.Array, probs: jax.Array | None
) -> jax.Array | None:
    if probs is None or rows is None:
        return None
    wide = grad.astype(checks.compute_dtype(grad, probs))[:, None, :]
    products = jnp.sum(_rows_at(rows, positions).astype(wide.dtype) * wide, -1)
    return _only_of_rows(products, positions, rows.shape[0]).astype(probs.dtype)
