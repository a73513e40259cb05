"""Writing and reading a paged cache in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core.bits import on_bits
from npujax._core.segments import segments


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

    return on_bits(read, slots, pages)
