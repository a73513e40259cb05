"""`scaled_masked_softmax` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def scaled_masked_softmax(
    x: ArrayLike, mask: ArrayLike | None = None, *, scale: float = 1.0, is_causal: bool = False
) -> np.ndarray:
    """`npujax.scaled_masked_softmax` in float64 NumPy.

    Examples:
        >>> print(scaled_masked_softmax([0, 0], [True, False]))
        [1. 0.]
    """
    logits = scale * f64(x)
    if mask is not None:
        logits = np.where(mask, logits, -10000)
    if is_causal:
        logits = np.where(np.tri(logits.shape[-1], dtype=bool), logits, -10000)
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(-1, keepdims=True)
