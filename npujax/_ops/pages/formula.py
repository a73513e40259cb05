"""Writing and reading a paged cache in plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.segments import segments


def by_slot(pages: jax.Array) -> jax.Array:
    return pages.reshape(pages.shape[0] * pages.shape[1], *pages.shape[2:])


def write_pages(pages: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    def write(slots: jax.Array, pages: jax.Array, rows: jax.Array) -> jax.Array:
        return by_slot(pages).at[slots].set(rows, mode="drop", wrap_negative_indices=False)

    if 0 in pages.shape:
        return pages
    return _on_bits(write, slots, pages, rows).reshape(pages.shape)


def read_pages(
    pages: jax.Array, page_table: jax.Array, lengths: jax.Array, first_page: jax.Array, size: Any
) -> jax.Array:
    if 0 in (*pages.shape, *page_table.shape):
        return jnp.zeros((size, *pages.shape[2:]), pages.dtype)
    sequences = segments(lengths, size)
    row = jnp.arange(size, dtype=jnp.int32)
    sequence = sequences.of(row)
    position = row - sequences.starts.at[sequence].get(mode="clip")
    skipped = jnp.clip(first_page, -1, page_table.shape[1]).at[sequence].get(mode="clip")
    slots = slots_of(pages, page_table, sequence, position + skipped * pages.shape[1])
    return read_slots(pages, jnp.where(skipped < 0, -1, slots))


def slots_of(
    pages: jax.Array, page_table: jax.Array, sequence: jax.Array, position: jax.Array
) -> jax.Array:
    """Where each position of each sequence lies, or -1 if the table names no page of the cache."""
    count, page_size = pages.shape[:2]
    entries = page_table.at[sequence, position // page_size]
    page = entries.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where((page >= 0) & (page < count), page * page_size + position % page_size, -1)


def read_slots(pages: jax.Array, slots: jax.Array) -> jax.Array:
    """A slot of -1 gives zeros."""

    def read(slots: jax.Array, pages: jax.Array) -> jax.Array:
        return by_slot(pages).at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    return _on_bits(read, slots, pages)


def _on_bits(move: Callable[..., jax.Array], slots: jax.Array, *arrays: jax.Array) -> jax.Array:
    """`move(slots, *arrays)`, which only copies values. XLA would widen narrow floats for it."""
    dtype = arrays[0].dtype
    if dtype.itemsize > 2 or not jnp.issubdtype(dtype, jnp.floating):
        return move(slots, *arrays)

    @jax.custom_jvp
    def moved(slots: jax.Array, *arrays: jax.Array) -> jax.Array:
        bits = [lax.bitcast_convert_type(a, f"uint{8 * dtype.itemsize}") for a in arrays]
        return lax.bitcast_convert_type(move(slots, *bits), dtype)

    @moved.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        # A page that many sequences share sums their gradients, which must be done in float32.
        wide_arrays = [array.astype(jnp.float32) for array in primals[1:]]
        wide_tangents = [tangent.astype(jnp.float32) for tangent in tangents[1:]]
        _, tangent = jax.jvp(partial(move, primals[0]), wide_arrays, wide_tangents)
        return moved(*primals), tangent.astype(dtype)

    return moved(slots, *arrays)
