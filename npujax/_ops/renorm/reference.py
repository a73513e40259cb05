"""`embedding_renorm` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def embedding_renorm(
    weight: ArrayLike, indices: ArrayLike, max_norm: float, norm_type: float = 2.0
) -> np.ndarray:
    """`npujax.embedding_renorm` in float64 NumPy.

    Examples:
        >>> print(embedding_renorm([[3, 4]], [0], 1).round(4))
        [[0.6 0.8]]
    """
    table = f64(weight)
    for row in np.unique(np.arange(len(table))[np.asarray(indices, np.int64)]):
        size = np.abs(table[row])
        unit = size.max(initial=0) if norm_type > 0 else size.min(initial=np.inf)
        unit = unit if norm_type != 0 and 0 < unit < np.inf else 1  # So that no power overflows.
        with np.errstate(divide="ignore"):
            norm = unit * np.linalg.norm(size / unit, norm_type)
        if norm > max_norm and not np.isnan(table[row]).any():
            table[row] *= max_norm / (norm + 1e-7)
    return table
