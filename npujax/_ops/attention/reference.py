"""Attention and its softmax in float64 NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    local_window_size: Any = None,
    align: str = "top_left",
    sink: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    keep: ArrayLike = True,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
) -> Any:
    """`npujax.attention` in float64 NumPy.

    Args:
        keep: The weights to keep, as `[B, N, Sq, Sk]` booleans, in place of a `dropout_key`.

    Examples:
        >>> import numpy as np
        >>> zeros = np.zeros((2, 1, 1))
        >>> print(attention(zeros, zeros, [[[1]], [[2]]], is_causal=True).ravel())
        [1.  1.5]
    """
    query = f64(query)
    queries, heads, width = query.shape[-3:]
    key, value = (np.repeat(f64(a), heads // np.shape(a)[-2], axis=-2) for a in (key, value))
    keys = key.shape[-3]
    logits = np.einsum("...qhd,...khd->...hqk", query, key)
    logits *= width**-0.5 if scale is None else scale
    if logits_soft_cap is not None:
        logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
    if bias is not None:
        bias = f64(bias)
        logits = np.where(bias == -np.inf, bias, logits + bias).reshape(logits.shape)

    is_pair = isinstance(local_window_size, list | tuple)
    left, right = local_window_size if is_pair else (local_window_size, local_window_size)
    query_count, key_count = (
        size if lengths is None else np.reshape(lengths, (*query.shape[:-3], 1, 1, 1)).astype(int)
        for lengths, size in [(query_seq_lengths, queries), (key_value_seq_lengths, keys)]
    )
    i, j = np.arange(queries)[:, None], np.arange(keys)
    ahead = j - i - (key_count - query_count if align == "bottom_right" else 0)
    seen = (i < query_count) & (j < key_count)
    seen = seen & (left is None or ahead >= -left) & (right is None or ahead <= right)
    seen = seen & (not is_causal or ahead <= 0) & (mask is None or np.asarray(mask))
    logits = np.where(seen, logits, -np.inf).reshape(logits.shape)

    # `exp(logits - lse)` would not do: beside a huge logit, `lse` has lost the sum's logarithm.
    sinks = -np.inf if sink is None else f64(sink)[:, None, None]
    largest = np.maximum(logits.max(-1, keepdims=True, initial=np.finfo(float).min), sinks)
    weights = np.exp(logits - largest)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - largest)
    divisor = np.where(total == 0, 1, total)
    weights /= divisor
    lse = np.where(total == 0, -np.inf, largest + np.log(divisor))[..., 0]
    is_padding = j[:, None, None] >= key_count
    value = np.where(is_padding, 0, value)
    out = np.einsum("...hqk,...khd->...qhd", weights * keep / (1 - dropout_rate), value)
    sees_a_key = (logits != -np.inf).any(-1).swapaxes(-1, -2)
    out = np.where(sees_a_key[..., None], out, 0)
    return (out, lse.swapaxes(-1, -2)) if return_residual else out


def packed_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    query_lengths: ArrayLike,
    key_lengths: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    keep: Sequence[ArrayLike] | None = None,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """`npujax.packed_attention` in float64 NumPy.

    Args:
        keep: The weights to keep, as `[N, Sq, Sk]` booleans for each sequence.
        **options: The other keywords of `attention`.

    Examples:
        >>> import numpy as np
        >>> zeros = np.zeros((2, 1, 1))
        >>> print(packed_attention(zeros, zeros, [[[1]], [[2]]], [1, 1]).ravel())
        [1. 2.]
    """
    query_ends = np.cumsum(query_lengths, dtype=int)
    key_ends = query_ends if key_lengths is None else np.cumsum(key_lengths, dtype=int)
    *queries, rest = np.split(f64(query), query_ends)
    keys, values = (np.split(f64(a), key_ends)[:-1] for a in (key, value))
    parts = []
    for i, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        corner = None if mask is None else np.asarray(mask)[: len(q), : len(k)]
        kept = True if keep is None else keep[i]
        parts.append(attention(q, k, v, mask=corner, keep=kept, return_residual=True, **options))
    parts.append(attention(rest, f64(key)[:0], f64(value)[:0], return_residual=True, **options))
    out, lse = map(np.concatenate, zip(*parts, strict=True))
    return (out, lse) if return_residual else out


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
