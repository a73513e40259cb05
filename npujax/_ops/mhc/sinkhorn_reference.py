"""`mhc_sinkhorn` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def mhc_sinkhorn(x: ArrayLike, *, eps: float = 1e-6, num_iters: int = 20) -> np.ndarray:
    """`npujax.mhc_sinkhorn` in float64 NumPy.

    Examples:
        >>> import numpy as np
        >>> print(mhc_sinkhorn(np.log([[9, 1], [2, 2]])).round(3).ravel())
        [0.75 0.25 0.25 0.75]
    """
    m = np.exp(f64(x) - f64(x).max(-1, keepdims=True, initial=-np.inf))
    m = m / m.sum(-1, keepdims=True) + eps
    for axis in [-2] + [-1, -2] * (num_iters - 1):
        m /= m.sum(axis, keepdims=True) + eps
    return m
