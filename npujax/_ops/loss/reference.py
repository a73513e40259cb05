"""The losses in float64 NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def log_softmax(logits: ArrayLike) -> np.ndarray:
    shifted = f64(logits) - f64(logits).max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "none",
) -> np.ndarray:
    """`npujax.cross_entropy` in float64 NumPy.

    Examples:
        >>> print(cross_entropy([[0, 0]], [1]).round(4))
        [0.6931]
    """
    log_prob = log_softmax(logits)
    weight = np.ones(log_prob.shape[-1]) if weight is None else f64(weight)
    counts = np.asarray(labels) != ignore_index
    labels = np.where(counts, labels, 0)
    of_label = np.take_along_axis(log_prob, labels[..., None], -1)[..., 0]
    loss = -(1 - label_smoothing) * weight[labels] * of_label
    if label_smoothing:
        loss -= label_smoothing * np.mean(weight * log_prob, -1)
    loss = np.where(counts, loss, 0)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / weight[labels[counts]].sum()


def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    logits_soft_cap: float | None = None,
    **options: Any,
) -> np.ndarray:
    """`npujax.linear_cross_entropy` in float64 NumPy.

    Args:
        **options: Its other keywords, but for `axis_name`.

    Examples:
        >>> print(linear_cross_entropy([[1]], [[2], [2]], [1]).round(4))
        [0.6931]
    """
    logits = f64(x) @ f64(weight).T
    if logits_soft_cap is not None:
        logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
    return cross_entropy(logits, labels, **options)
