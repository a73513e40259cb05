"""The recurrent operators in float64 NumPy, one token at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64


def gated_delta_rule(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    scale: float | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.gated_delta_rule` in float64 NumPy.

    Examples:
        >>> out, state = gated_delta_rule([[[2]]], [[[1]]], [[[4]]], [[0]], [[0.5]], lengths=[1])
        >>> print(out.ravel(), state.ravel())
        [4.] [2.]
    """
    query, key, value, log_decay, beta = map(f64, (query, key, value, log_decay, beta))
    *_, heads, value_width = value.shape
    query, key = (np.repeat(array, heads // key.shape[-2], -2) for array in (query, key))
    scale = key.shape[-1] ** -0.5 if scale is None else float(scale)
    sequences = list(_tokens_of_each(value, lengths))
    states = np.zeros((len(sequences), heads, key.shape[-1], value_width))
    if initial_state is not None:
        states[...] = f64(initial_state)
    out = np.zeros_like(value)
    for state, tokens in zip(states, sequences, strict=True):
        for t in tokens:
            state *= np.exp(log_decay[t])[:, None, None]
            update = beta[t][:, None] * (value[t] - np.einsum("nk,nkv->nv", key[t], state))
            state += np.einsum("nk,nv->nkv", key[t], update)
            out[t] = scale * np.einsum("nk,nkv->nv", query[t], state)
    return out, states


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    initial_state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.causal_conv1d` in float64 NumPy.

    Examples:
        >>> y, state = causal_conv1d([[[1], [2]]], [[10], [100]])
        >>> print(y.ravel(), state.ravel())
        [100. 210.] [2.]
    """
    x, weight = f64(x), f64(weight)
    sequences = list(_tokens_of_each(x, lengths))
    states = np.zeros((len(sequences), len(weight) - 1, x.shape[-1]))
    if initial_state is not None:
        states[...] = f64(initial_state)
    y = np.zeros_like(x)
    for state, tokens in zip(states, sequences, strict=True):
        for t in tokens:
            window = np.vstack([state, x[t]])
            y[t] = (weight * window).sum(0) + (0 if bias is None else f64(bias))
            state[...] = window[1:]
    return y, states


def _tokens_of_each(array: np.ndarray, lengths: ArrayLike | None) -> Iterator[list[Any]]:
    """For each sequence, the indices of its tokens in `array`."""
    if lengths is None:
        for sequence in range(array.shape[0]):
            yield [(sequence, position) for position in range(array.shape[1])]
        return
    start = 0
    for length in np.asarray(lengths).tolist():
        yield list(range(start, start + length))
        start += length
