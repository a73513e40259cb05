"""The rotary embeddings in float64 NumPy."""

from __future__ import annotations

from collections.abc import Sequence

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


def rotary_embedding(
    x: ArrayLike,
    positions: ArrayLike,
    table: ArrayLike,
    *,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    alternate_sections: bool = False,
) -> np.ndarray:
    """`npujax.rotary_embedding` in float64 NumPy.

    Examples:
        >>> print(rotary_embedding([[[1, 2, 3]]], [0], [[0, 1]]))
        [[[-2.  1.  3.]]]
    """
    x, table, positions = f64(x), f64(table), np.asarray(positions, int)
    out, angles = x.copy(), table.shape[1] // 2
    for angle in range(angles):
        if sections is None:
            rows = positions
        elif alternate_sections:
            rows = positions[angle % 3 if angle < 3 * sections[1] else 0]
        else:
            rows = positions[np.searchsorted(np.cumsum(sections), angle, side="right")]
        cos, sin = table[rows, angle, None], table[rows, angles + angle, None]
        a, b = (2 * angle, 2 * angle + 1) if interleaved else (angle, angles + angle)
        out[..., a] = x[..., a] * cos - x[..., b] * sin
        out[..., b] = x[..., b] * cos + x[..., a] * sin
    return out
