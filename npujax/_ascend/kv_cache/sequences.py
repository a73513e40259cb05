"""Sequences of different lengths, brought from where Ascend keeps them to `[B, S, ...]` and back.

Whatever lies past a sequence's length may be NaN, and comes out as zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.kv_cache.in_place import numpy_or_jax
from npujax._ascend.kv_cache.layouts import Axes
from npujax._core import checks
from npujax._core.alignment import next_power_of_two
from npujax._core.segments import segments
from npujax._core.spoiling import is_within
from npujax._ops.kv_cache.slots import read_slots

# For attention that reads the pages where they lie, a table's unused entries cost next to nothing.
FREE_PAGES = 512


def room_for(lengths: Any, most: int) -> int:
    """A static size that holds the longest. It is a power of two, so that few sizes compile."""
    if checks.is_traced(lengths):
        return most
    longest = int(np.asarray(lengths).max(initial=1))
    return min(most, next_power_of_two(longest))


def require_at_most(name: str, lengths: Any, most: int, of: str) -> None:
    if not checks.is_traced(lengths) and (longest := np.asarray(lengths).max(initial=0)) > most:
        raise ValueError(f"{name} gives a length of {longest}, but {of} has room for {most}")


def pages_in_use(table: Any, lengths: Any, page_size: int) -> int:
    """How many of the table's columns to read. Concrete lengths are known to fit it."""
    if checks.is_traced(lengths) or not checks.is_static(*table.shape):
        return table.shape[1]
    return -(-room_for(lengths, 2**31) // max(page_size, 1))


def in_use(table: Any, lengths: Any, page_size: int, free_pages: int = 0) -> Any:
    """The table with a width that follows from the lengths, if they are concrete.

    So a wide table costs nothing, and one that grows with its sequences compiles few programs. It
    is not cut below `free_pages`, so that a server's table keeps one width whatever its lengths.
    """
    if checks.is_traced(lengths) or not checks.is_static(*table.shape):
        return table
    kept = min(next_power_of_two(table.shape[1]), free_pages)
    width = max(pages_in_use(table, lengths, page_size), kept)
    if width == table.shape[1]:
        return table
    xp = numpy_or_jax(table)
    reached = xp.asarray(table)[:, :width]
    return xp.pad(reached, ((0, 0), (0, width - reached.shape[1])), constant_values=-1)


def with_empty_ones(*by_sequence: Any) -> tuple[Any, ...]:
    """Concrete lengths and tables, or None, with empty sequences added up to a power of two."""
    count = len(by_sequence[0])
    if count == 0 or any(map(checks.is_traced, by_sequence)) or count == next_power_of_two(count):
        return by_sequence

    def padded(array: Any) -> np.ndarray:
        spare = np.zeros((next_power_of_two(count) - count, *array.shape[1:]), array.dtype)
        return np.concatenate([array, spare])

    return jax.tree.map(padded, by_sequence)


def without_padding(dense: jax.Array, lengths: jax.Array, fill: float = 0) -> jax.Array:
    is_own = jnp.arange(dense.shape[1], dtype=jnp.int32)[None, :] < lengths[:, None]
    return jnp.where(jnp.expand_dims(is_own, range(2, dense.ndim)), dense, fill)


def from_packed(packed: jax.Array, lengths: jax.Array, size: int) -> jax.Array:
    """`[T, ...]` as `[B, size, ...]`."""
    if len(packed) == 0:
        return jnp.zeros((len(lengths), size, *packed.shape[1:]), packed.dtype)
    starts = segments(lengths, len(packed)).starts
    rows = starts[:, None] + jnp.arange(size, dtype=jnp.int32)[None, :]
    return without_padding(packed.at[rows].get(mode="clip"), lengths)


def to_packed(dense: jax.Array, lengths: jax.Array, tokens: int, fill: float = 0) -> jax.Array:
    """The reverse of `from_packed`. Tokens past the total get `fill`."""
    if 0 in dense.shape[:2]:
        return jnp.full((tokens, *dense.shape[2:]), fill, dense.dtype)
    sequences, token = segments(lengths, tokens), jnp.arange(tokens, dtype=jnp.int32)
    sequence = sequences.of(token)
    row = token - sequences.starts.at[sequence].get(mode="clip")
    return dense.at[sequence, row].get(mode="fill", fill_value=fill)


def from_pages(cache: jax.Array, axes: Axes, table: jax.Array) -> jax.Array:
    """Copies of the table's pages, as `[B, S, K, D]`. A page that the cache lacks gives zeros."""
    own = axes.to_standard(jax.lax.collapse(read_slots(cache[:, None], table, 0), 0, 2))
    return own.reshape(table.shape[0], table.shape[1] * own.shape[1], *own.shape[2:])


def do_not_fit(
    lengths: jax.Array, most: int, shape: tuple[int, ...], table: jax.Array | None = None
) -> jax.Array:
    """For each sequence, whether its length is bad, or it reads a page that the cache lacks.

    `shape` is that of the array which holds them: `[T, N, D]`, `[B, S, N, D]`, or with a `table`
    `[P, page, K, D]`.
    """
    is_bad = ~is_within(lengths, most)
    if len(shape) == 3:
        is_bad |= segments(lengths, shape[0]).is_bad
    if table is not None:
        count, page_size = shape[:2]
        first_row = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)
        is_read = first_row[None, :] < lengths[:, None]
        is_bad |= (is_read & ~is_within(table, count - 1)).any(1)
    return is_bad


def for_each_token(flags: jax.Array, lengths: jax.Array, tokens: int) -> jax.Array:
    """From a flag for each packed sequence. A token past the total gets False."""
    sequence = segments(lengths, tokens).of(jnp.arange(tokens, dtype=jnp.int32))
    return jnp.pad(flags, (0, 1))[sequence]
