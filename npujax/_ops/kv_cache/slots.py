"""Writing and reading a paged cache in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core.bits import on_bits
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled_value


def by_slot(pages: jax.Array) -> jax.Array:
    return pages.reshape(pages.shape[0] * pages.shape[1], *pages.shape[2:])


def write_pages(pages: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    def write(slots: jax.Array, pages: jax.Array, rows: jax.Array) -> jax.Array:
        return by_slot(pages).at[slots].set(rows, mode="drop", wrap_negative_indices=False)

    if 0 in pages.shape:
        return pages
    return on_bits(write, slots, pages, rows).reshape(pages.shape)


def read_pages(
    pages: jax.Array, page_table: jax.Array, lengths: jax.Array, first_page: jax.Array, size: Any
) -> jax.Array:
    if lengths.shape[0] == 0:
        return jnp.zeros((size, *pages.shape[2:]), pages.dtype)
    sequences = segments(lengths, size)
    row = jnp.arange(size, dtype=jnp.int32)
    sequence = sequences.of(row)
    position = row - sequences.starts.at[sequence].get(mode="clip")
    page_size, table_width = pages.shape[1], page_table.shape[1]
    skipped = jnp.clip(first_page, 0, table_width)
    is_bad = sequences.is_bad | (first_page < 0) | (lengths > (table_width - skipped) * page_size)
    position += skipped.at[sequence].get(mode="clip") * page_size
    slots = slots_of(pages, page_table, sequence, position)
    slots = jnp.where(is_bad.at[sequence].get(mode="clip"), -1, slots)
    is_in_a_sequence = sequence < lengths.shape[0]
    missing = jnp.where(is_in_a_sequence, spoiled_value(pages.dtype), np.zeros((), pages.dtype))
    return read_slots(pages, slots, missing)


def slots_of(
    pages: jax.Array, page_table: jax.Array, sequence: jax.Array, position: jax.Array
) -> jax.Array:
    """Where each position of each sequence lies, or -1 if the table names no page of the cache."""
    count, page_size = pages.shape[:2]
    if 0 in (page_size, *page_table.shape):
        return jnp.full_like(position, -1)
    entries = page_table.at[sequence, position // page_size]
    page = entries.get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where((page >= 0) & (page < count), page * page_size + position % page_size, -1)


def read_slots(pages: jax.Array, slots: jax.Array, missing: Any) -> jax.Array:
    """A slot that the cache lacks, such as -1, gives `missing`: one number, or one for each."""
    row_axes = range(slots.ndim, slots.ndim + pages.ndim - 2)
    fill = jnp.expand_dims(jnp.broadcast_to(jnp.array(missing, pages.dtype), slots.shape), row_axes)
    if 0 in pages.shape:
        return jnp.broadcast_to(fill, (*slots.shape, *pages.shape[2:]))

    def read(slots: jax.Array, pages: jax.Array, fill: jax.Array) -> jax.Array:
        rows = by_slot(pages)
        is_in_cache = jnp.expand_dims((slots >= 0) & (slots < rows.shape[0]), row_axes)
        return jnp.where(is_in_cache, rows.at[slots].get(mode="clip"), fill)

    return on_bits(read, slots, pages, fill)
