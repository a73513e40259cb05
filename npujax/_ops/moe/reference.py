"""Choosing experts, and routing tokens to them, in float64 NumPy."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def moe_permute(
    tokens: ArrayLike, expert_ids: ArrayLike, num_experts: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`npujax.moe_permute` in float64 NumPy.

    Examples:
        >>> print(moe_permute([[10], [20]], [[2, 0], [1, 2]], 3)[1].ravel())
        [2 0 1 3]
    """
    ids = np.asarray(expert_ids, np.int64)
    copies = ids.shape[1] if ids.ndim == 2 else 1
    order = np.argsort(ids.ravel(), kind="stable")
    group_sizes = np.bincount(ids[ids < num_experts], minlength=num_experts)
    return f64(tokens)[order // copies], np.argsort(order).reshape(ids.shape), group_sizes


def moe_unpermute(
    permuted: ArrayLike, positions: ArrayLike, probs: ArrayLike | None = None
) -> np.ndarray:
    """`npujax.moe_unpermute` in float64 NumPy.

    Examples:
        >>> print(moe_unpermute([[1], [10]], [[1, 0]], [[0.5, 2]]))
        [[7.]]
    """
    permuted, positions = f64(permuted), np.asarray(positions)
    probs = np.ones(positions.shape) if probs is None else f64(probs)
    out = np.zeros((len(positions), permuted.shape[1]))
    for copy, position in np.ndenumerate(positions):
        if position < len(permuted):
            out[copy[0]] += probs[copy] * permuted[position]
    return out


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
