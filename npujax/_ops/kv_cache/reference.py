"""The paged cache, and attention over it, in float64 NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64
from npujax._ops.attention.reference import packed_attention


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    key_lengths: ArrayLike,
    query_lengths: ArrayLike | None = None,
    **options: Any,
) -> Any:
    """`npujax.paged_attention` in float64 NumPy.

    Args:
        **options: Its keywords.

    Examples:
        >>> pages = [[[[1]]], [[[2]]]]
        >>> print(paged_attention([[[0]]], pages, pages, [[1, 0]], [2]).ravel())
        [1.5]
    """

    def read(name: str, pages: ArrayLike) -> np.ndarray:
        scale, offset = options.pop(f"{name}_scale", None), options.pop(f"{name}_offset", None)
        if scale is not None:
            pages = (f64(pages) + f64(0 if offset is None else offset)) * f64(scale)
        return read_pages(pages, page_table, key_lengths, size=int(np.sum(key_lengths)))

    key, value = read("key", key_pages), read("value", value_pages)
    if query_lengths is None:
        query_lengths = np.ones_like(key_lengths)
    lengths = query_lengths, key_lengths
    return packed_attention(query, key, value, *lengths, align="bottom_right", **options)


def merge_attention(outs: ArrayLike, lses: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.merge_attention` in float64 NumPy.

    Examples:
        >>> print(merge_attention([[1], [3]], [0, 0])[0])
        [2.]
    """
    outs, lses = f64(outs), f64(lses)
    out, lse = np.zeros(outs.shape[1:]), np.zeros(lses.shape[1:])
    for index in np.ndindex(lse.shape):
        own_outs, own_lses = outs[:, *index], lses[:, *index]
        has_keys = ~np.isinf(own_lses)
        lse[index] = np.logaddexp.reduce(own_lses[has_keys])
        out[index] = np.exp(own_lses[has_keys] - lse[index]) @ own_outs[has_keys]
    return out, lse


def write_pages(pages: ArrayLike, rows: ArrayLike, slots: ArrayLike) -> np.ndarray:
    """`npujax.write_pages` in float64 NumPy.

    Examples:
        >>> print(write_pages([[[[1]], [[2]]]], [[[7]]], [1]).ravel())
        [1. 7.]
    """
    written = f64(pages)
    for row, slot in zip(f64(rows), np.asarray(slots), strict=True):
        if slot >= 0:
            written[divmod(slot, written.shape[1])] = row
    return written


def read_pages(
    pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    size: int,
    first_page: ArrayLike | None = None,
) -> np.ndarray:
    """`npujax.read_pages` in float64 NumPy.

    Examples:
        >>> print(read_pages([[[[1]]], [[[2]]]], [[1, 0]], [2], size=3).ravel())
        [2. 1. 0.]
    """
    pages, table = f64(pages), np.asarray(page_table)
    _, page_size, *row_shape = pages.shape
    rows, count = np.zeros((size, *row_shape)), 0
    for sequence, length in enumerate(np.asarray(lengths)):
        skipped = 0 if first_page is None else np.asarray(first_page)[sequence]
        for j in range(length):
            rows[count] = pages[table[sequence, skipped + j // page_size], j % page_size]
            count += 1
    return rows
