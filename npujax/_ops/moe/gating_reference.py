"""`moe_gate` in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def moe_gate(
    logits: ArrayLike,
    k: int,
    *,
    score: str = "softmax",
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score: str = "max",
    normalize: bool = False,
    scale: float = 1.0,
    eps: float = 1e-20,
) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.moe_gate` in float64 NumPy.

    Examples:
        >>> print(*moe_gate([[0, 0]], 1))
        [[0.5]] [[0]]
    """
    logits = f64(logits)
    if score == "softmax":
        p = np.exp(logits - logits.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
    else:
        p = np.exp(-np.logaddexp(0, -logits))
    ids = np.zeros((len(p), k), np.int32)
    for token, merit in enumerate(p + (0 if bias is None else f64(bias))):
        by_group = np.where(np.isnan(merit), np.inf, np.maximum(merit, -1e300)).reshape(groups, -1)
        counted = 2 if group_score == "top2" else 1
        group_merit = np.sort(by_group)[:, -counted:].sum(1)
        by_group[np.argsort(-group_merit, kind="stable")[top_groups:]] = -np.inf
        ids[token] = np.argsort(-by_group.ravel(), kind="stable")[:k]
    weights = np.take_along_axis(p, ids, 1)
    if bias is not None:
        weights[np.isnan(f64(bias))[ids]] = np.nan
    if normalize:
        weights /= weights.sum(1, keepdims=True) + eps
    return scale * weights, ids
