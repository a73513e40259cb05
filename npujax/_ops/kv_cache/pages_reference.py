"""A paged cache in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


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
