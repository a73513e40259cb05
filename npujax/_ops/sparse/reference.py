"""The indexer and sparse attention in float64 NumPy."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64
from npujax._ops.attention.reference import attention


def index_top_k(
    query: ArrayLike, key: ArrayLike, weights: ArrayLike, k: int, *, is_causal: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.index_top_k` in float64 NumPy.

    Examples:
        >>> print(*index_top_k([[[1]]], [[[1]], [[3]]], [[2]], 1))
        [[1]] [[6.]]
    """
    query, key, weights = f64(query), f64(key), f64(weights)
    queries, keys = query.shape[-3], key.shape[-3]
    indices = np.full((*query.shape[:-2], k), -1, np.int32)
    scores = np.full(indices.shape, -np.inf)
    for *batch, i in np.ndindex(query.shape[:-2]):
        seen = max(i + 1 + keys - queries, 0) if is_causal else keys
        own = weights[*batch, i] @ np.maximum(query[*batch, i] @ key[*batch, :seen, 0].T, 0)
        best = np.argsort(np.where(np.isnan(own), -np.inf, -own), kind="stable")[:k]
        indices[*batch, i, : len(best)], scores[*batch, i, : len(best)] = best, own[best]
    return indices, scores


def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    indices: ArrayLike,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
) -> Any:
    """`npujax.sparse_attention` in float64 NumPy.

    Examples:
        >>> values = [[[1]], [[2]], [[5]]]
        >>> print(sparse_attention([[[0]]], values, values, [[2, 0, -1]]).ravel())
        [3.]
    """
    query, key, value, indices = f64(query), f64(key), f64(value), np.asarray(indices)
    queries, keys = query.shape[-3], key.shape[-3]
    out, lse = np.zeros((*query.shape[:-1], value.shape[-1])), np.zeros(query.shape[:-1])
    for *batch, i in np.ndindex(query.shape[:-2]):
        last = i + keys - queries if is_causal else keys
        listed = [j for j in takewhile(lambda j: j >= 0, indices[*batch, i]) if j <= last]
        own = query[*batch, i : i + 1], key[*batch, listed], value[*batch, listed]
        (out[*batch, i],), (lse[*batch, i],) = attention(
            *own, scale=scale, return_residual=True, logits_soft_cap=logits_soft_cap
        )
    return (out, lse) if return_residual else out
