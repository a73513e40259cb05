"""The activations in float64 NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def gelu(x: ArrayLike, approximate: bool | str) -> np.ndarray:
    x = f64(x)
    if approximate in (True, "tanh"):
        return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * np.vectorize(math.erfc, [np.float64])(-x / math.sqrt(2)) / 2


def _is_pair(x: Any) -> bool:
    """A nested list of numbers is one array."""
    return isinstance(x, list | tuple) and len(x) == 2 and all(hasattr(item, "shape") for item in x)


def _halves(x: Any, axis: int) -> list[np.ndarray]:
    return list(map(f64, x)) if _is_pair(x) else np.split(f64(x), 2, axis)


def swiglu(x: ArrayLike, axis: int = -1) -> np.ndarray:
    """`npujax.swiglu` in float64 NumPy.

    Examples:
        >>> print(swiglu([1, 2]).round(4))
        [1.4621]
    """
    a, b = _halves(x, axis)
    return a * _sigmoid(a) * b


def geglu(
    x: ArrayLike,
    axis: int = -1,
    *,
    approximate: bool | str = True,
    activate_left: bool = False,
) -> np.ndarray:
    """`npujax.geglu` in float64 NumPy.

    Examples:
        >>> print(geglu([1, 2]).round(4))
        [1.9546]
    """
    a, b = _halves(x, axis)
    return gelu(a, approximate) * b if activate_left or _is_pair(x) else a * gelu(b, approximate)


def fast_gelu(x: ArrayLike) -> np.ndarray:
    """`npujax.fast_gelu` in float64 NumPy.

    Examples:
        >>> print(fast_gelu([1]).round(4))
        [0.8458]
    """
    return f64(x) * _sigmoid(1.702 * f64(x))


def clipped_swiglu(
    x: ArrayLike,
    axis: int = -1,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool | None = None,
) -> np.ndarray:
    """`npujax.clipped_swiglu` in float64 NumPy.

    Examples:
        >>> print(clipped_swiglu([9, -9], interleaved=True).round(5))
        [-41.99972]
    """
    if interleaved is None and not _is_pair(x):
        raise TypeError("interleaved is required for one array")
    a, b = _halves(x, axis)
    if interleaved:
        evens = np.arange(0, np.shape(x)[axis], 2)
        a, b = f64(x).take(evens, axis), f64(x).take(evens + 1, axis)
    a = np.minimum(a, limit)
    return a * _sigmoid(alpha * a) * (np.clip(b, -limit, limit) + bias)
