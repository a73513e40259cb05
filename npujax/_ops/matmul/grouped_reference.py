"""`grouped_matmul` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def grouped_matmul(
    lhs: ArrayLike, rhs: ArrayLike, group_sizes: ArrayLike, bias: ArrayLike | None = None
) -> np.ndarray:
    """`npujax.grouped_matmul` in float64 NumPy.

    Examples:
        >>> print(grouped_matmul([[1], [2]], [[[10]], [[20]]], [1, 1]).ravel())
        [10. 40.]
    """
    lhs, rhs = f64(lhs), f64(rhs)
    out, start = np.zeros((len(lhs), rhs.shape[2])), 0
    for group, size in enumerate(np.asarray(group_sizes).tolist()):
        rows = slice(start, start + size)
        out[rows] = lhs[rows] @ rhs[group] + (0 if bias is None else f64(bias)[group])
        start += size
    return out
