"""MoE routing in float64 NumPy."""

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
