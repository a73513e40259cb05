"""`top_k_top_p` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def top_k_top_p(
    logits: ArrayLike, *, k: ArrayLike | None = None, p: ArrayLike | None = None
) -> np.ndarray:
    """`npujax.top_k_top_p` in float64 NumPy.

    Examples:
        >>> print(top_k_top_p([1, 3, 2], k=2))
        [-inf   3.   2.]
    """
    kept = f64(logits)
    *rows, vocabulary = kept.shape
    for index in np.ndindex(*rows) if vocabulary else ():
        row = kept[index]
        if k is not None:
            count = min(np.broadcast_to(k, rows)[index], vocabulary)
            row[row < np.sort(row)[-count]] = -np.inf
        if p is not None:
            order = np.argsort(row, kind="stable")
            weights = np.exp(row[order] - row.max())
            is_in_tail = (
                np.cumsum(weights / weights.sum()) <= 1 - np.broadcast_to(f64(p), rows)[index]
            )
            row[order[:-1][is_in_tail[:-1]]] = -np.inf
    return kept
