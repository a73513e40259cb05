"""RMSNorm in float64 NumPy."""

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def rms_norm(x: ArrayLike, gamma: ArrayLike, *, epsilon: float = 1e-6) -> np.ndarray:
    x, gamma = f64(x), f64(gamma)
    mean_square = np.mean(x * x, axis=tuple(range(-gamma.ndim, 0)), keepdims=True)
    return x / np.sqrt(mean_square + epsilon) * gamma


def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, gamma: ArrayLike, *, epsilon: float = 1e-6
) -> tuple[np.ndarray, np.ndarray]:
    total = f64(x) + f64(residual)
    return rms_norm(total, gamma, epsilon=epsilon), total
