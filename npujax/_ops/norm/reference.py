"""RMSNorm in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def rms_norm(x: ArrayLike, gamma: ArrayLike, *, epsilon: float = 1e-6) -> np.ndarray:
    """`npujax.rms_norm` in float64 NumPy.

    Examples:
        >>> print(rms_norm([3, 4], [1, 2]).round(3))
        [0.849 2.263]
    """
    x, gamma = f64(x), f64(gamma)
    mean_square = np.mean(x * x, axis=tuple(range(-gamma.ndim, 0)), keepdims=True)
    return x / np.sqrt(mean_square + epsilon) * gamma


def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, gamma: ArrayLike, *, epsilon: float = 1e-6
) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.add_rms_norm` in float64 NumPy.

    Examples:
        >>> print(*add_rms_norm([1, 1], [1, -3], [1, 1], epsilon=0))
        [ 1. -1.] [ 2. -2.]
    """
    total = f64(x) + f64(residual)
    return rms_norm(total, gamma, epsilon=epsilon), total
