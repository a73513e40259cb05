"""`linear` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> np.ndarray:
    """`npujax.linear` in float64 NumPy.

    Examples:
        >>> print(linear([1, 2], [[3, 4]], [0.5]))
        [11.5]
    """
    return f64(x) @ f64(weight).T + (0 if bias is None else f64(bias))
