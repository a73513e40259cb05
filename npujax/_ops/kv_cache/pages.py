"""`write_pages` and `read_pages`."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.kv_cache import passes


@takes_wrapped_arrays
def write_pages(pages: Array, rows: Array, slots: Indices) -> jax.Array:
    """The cache with `rows[t]` in slot `slots[t]`. Slot `n` is row `n % page` of page `n // page`.

    If the caller's `jax.jit` donates `pages`, they are written in place, in a time that does not
    depend on their number.

    Args:
        pages: `[P, page, K, D]`, of any dtype.
        rows: `[T, K, D]`, of that dtype.
        slots: `[T]` integers. A negative one is skipped, and so is a traced one past the end. A
            slot that is named twice gets either row.

    Returns:
        An array like `pages`.

    Raises:
        IndexError: A concrete slot is past the end of the cache.
        ValueError: The shapes do not fit one another.
        TypeError: The dtypes differ, or `slots` does not hold integers.

    Examples:
        >>> import jax.numpy as jnp
        >>> rows = jnp.array([7.0, 8.0]).reshape(2, 1, 1)
        >>> print(write_pages(jnp.zeros((2, 2, 1, 1)), rows, [3, -1]).ravel())
        [0. 0. 0. 7.]
    """
    check_pages("pages", pages)
    checks.arrays(rows=rows)
    checks.rank("rows", rows, "T", "K", "D")
    checks.shape("rows", rows, (rows.shape[0], *pages.shape[2:]), "[T, K, D]", pages=pages)
    checks.same_dtype("rows", rows, "pages", pages)
    slots = checked_slots("slots", slots, "pages", pages.shape[0] * pages.shape[1])
    checks.shape("slots", slots, rows.shape[:1], "[T]", rows=rows)
    return _jitted_write_pages(pages, rows, slots)


@takes_wrapped_arrays
def read_pages(
    pages: Array,
    page_table: Indices,
    lengths: Indices,
    *,
    size: int,
    first_page: Indices | None = None,
) -> jax.Array:
    """The rows of several sequences from a cache, end to end, and then zeros.

    Row `j` of sequence `b` is row `j % page` of page `page_table[b, first_page[b] + j // page]`.
    Where a traced page or count does not fit, the rows are NaN, or -1 if they are integers.

    Args:
        pages: `[P, page, K, D]`, of any dtype.
        page_table: `[B, pages]` integers. Only the entries that the lengths reach are read.
        lengths: `[B]` counts of rows.
        size: The result's number of rows. It is static.
        first_page: `[B]` counts of the table's entries to skip. None means zeros.

    Returns:
        `[size, K, D]`, in the dtype of `pages`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: The shapes do not fit one another, or concrete lengths are negative, total more
            than `size` or reach past the table.
        TypeError: An argument that must hold integers does not.

    Examples:
        >>> import jax.numpy as jnp
        >>> pages = jnp.arange(6.0).reshape(3, 2, 1, 1)
        >>> print(read_pages(pages, [[2, 0]], [3], size=4).ravel())
        [4. 5. 0. 0.]
    """
    check_pages("pages", pages)
    size = checks.whole("size", size, 0, 2**31 - 1)
    lengths = checks.lengths("lengths", lengths, size, "size")
    if first_page is not None:
        first_page = checks.naturals("first_page", first_page)
        checks.shape("first_page", first_page, lengths.shape, "that of lengths")
    names = TableNames("page_table", "pages", "lengths")
    table = checked_table(names, page_table, pages.shape[:2], lengths, first_page)
    return jitted_read_pages(pages, table, lengths, first_page, size)


def check_pages(name: str, pages: Any) -> None:
    checks.arrays(**{name: pages})
    checks.rank(name, pages, "P", "page", "K", "D")


def checked_slots(name: str, slots: Any, pages_name: str, count: int) -> Array:
    slots = checks.integers(name, slots)
    if not checks.is_traced(slots) and checks.is_static(count) and slots.size:
        last = int(np.asarray(slots).max())
        if last >= count:
            raise IndexError(f"{name} holds {last}, but {pages_name} has {count} slots")
    return checks.as_int32(slots)


class TableNames(NamedTuple):
    """The caller's, for errors."""

    table: str
    pages: str
    lengths: str


def checked_table(
    names: TableNames,
    page_table: Any,
    count_and_page_size: tuple[int, ...],
    lengths: Array,
    first_page: Array | None = None,
) -> Array:
    """The lengths and `first_page` are checked already. What is concrete must lie in the cache."""
    table = checks.as_int32(checks.integers(names.table, page_table))
    checks.rank(names.table, table, "B", "pages")
    expected = lengths.shape[0], table.shape[1]
    checks.shape(names.table, table, expected, "[B, pages]", **{names.lengths: lengths})
    count, page_size = count_and_page_size
    is_known = checks.is_static(count, page_size, table.shape[1])
    if checks.is_traced(lengths) or checks.is_traced(first_page) or not is_known:
        return table

    rows = np.asarray(lengths, np.int64)[:, None]
    first = np.zeros_like(rows) if first_page is None else np.asarray(first_page, np.int64)[:, None]
    room = np.maximum(table.shape[1] - first, 0) * page_size
    if (rows > room).any():
        sequence = int(np.argmax(rows > room))
        after = "" if first_page is None else " after the pages that are skipped"
        raise ValueError(
            f"{names.lengths} holds {rows[sequence, 0]}, but that row of {names.table} names"
            f" {room[sequence, 0]} slots of {names.pages}{after}"
        )
    if not checks.is_traced(table):
        first_row = (np.arange(table.shape[1]) - first) * page_size
        read = np.asarray(table)[(first_row >= 0) & (first_row < rows)]
        for page in read[(read < 0) | (read >= count)]:
            raise IndexError(f"{names.table} holds {page}, but {names.pages} has {count} pages")
    return table


@jax.jit
def _jitted_write_pages(pages: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    arguments = vary_alike((pages, rows, slots))
    return automatically_sharded(passes.write, PartitionSpec(*spec_of(pages)), *arguments)


@partial(jax.jit, static_argnums=4)
def jitted_read_pages(
    pages: jax.Array, table: jax.Array, lengths: jax.Array, first_page: jax.Array | None, size: int
) -> jax.Array:
    first_page = 0 * lengths if first_page is None else first_page
    arguments = vary_alike((pages, table, lengths, first_page))
    spec = PartitionSpec(None, *spec_of(pages)[2:])
    return automatically_sharded(partial(passes.read, size=size), spec, *arguments)
