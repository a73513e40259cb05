"""`rotary_mul` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def rotary_mul(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, *, interleaved: bool = False
) -> np.ndarray:
    """`npujax.rotary_mul` in float64 NumPy.

    Examples:
        >>> print(rotary_mul([1, 2, 3, 4], 0, 1))
        [-3. -4.  1.  2.]
    """
    x = f64(x)
    half = x.shape[-1] // 2
    first, second = np.s_[::2, 1::2] if interleaved else np.s_[:half, half:]
    turned = np.empty_like(x)
    turned[..., first], turned[..., second] = -x[..., second], x[..., first]
    return x * f64(cos) + turned * f64(sin)
