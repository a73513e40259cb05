"""The gated delta rule on one piece of one sequence: a single token, or a chunk of them.

A state is `[N, Dk, Dv]`. Every array is in the dtype to compute in, and has all `N` heads.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_einsum = partial(jnp.einsum, precision="highest")


class Tokens(NamedTuple):
    """The operator's arguments that have an entry for each token."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array
    beta: jax.Array


def with_all_heads(tokens: Tokens) -> Tokens:
    """Each head gets its own copy of the query and the key that it shares with others."""
    sharers = tokens.value.shape[1] // max(tokens.key.shape[1], 1)
    query, key = (jnp.repeat(array, sharers, axis=1) for array in (tokens.query, tokens.key))
    return tokens._replace(query=query, key=key)


def step(state: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
    """The next state, and the output before its scale. `log_decay` is `[N]` or `[N, Dk]`."""
    query, key, value, log_decay, beta = token
    decay = jnp.exp(log_decay)
    state = state * jnp.expand_dims(decay, range(decay.ndim, 3))
    recalled = (key[:, :, None] * state).sum(1)
    update = beta[:, None] * (value - recalled)
    state += key[:, :, None] * update[:, None, :]
    return state, (query[:, :, None] * state).sum(1)


def chunk(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """`step` for each token in turn, as matrix products.

    Each token adds `outer(key, update)` to the state. Its update depends linearly on those before
    it, so together they solve a triangular system.
    """
    if len(tokens.query) == 1:
        state, out = step(state, Tokens(*(array[0] for array in tokens)))
        return state, out[None]
    query, key, value, log_decay, beta = (array.swapaxes(0, 1) for array in tokens)
    since_start = jnp.exp(jnp.cumsum(log_decay, 1))[:, :, None]
    between = _decay_between(log_decay)
    until_end = between[:, -1, :, None]

    overlaps = beta[:, :, None] * between * _einsum("nik,njk->nij", key, key)
    recalled = since_start * _einsum("nik,nkv->niv", key, state)
    targets = beta[:, :, None] * (value - recalled)
    updates = _einsum("nij,njv->niv", _unit_triangular_inverse(overlaps), targets)

    weights = between * _einsum("nik,njk->nij", query, key)
    out = since_start * _einsum("nik,nkv->niv", query, state)
    out += _einsum("nij,njv->niv", weights, updates)
    state = since_start[:, -1:] * state + _einsum("nik,niv->nkv", until_end * key, updates)
    return state, out.swapaxes(0, 1)


def _decay_between(log_decay: jax.Array) -> jax.Array:
    """`[N, i, j]`: what is left at token `i` of what token `j` wrote, and 0 if `j` is the later.

    Each exponent is a sum of its own terms. A difference of two running sums would lose them
    behind one strong decay, and would be NaN behind a decay of 0.
    """
    later, earlier = np.indices((1, log_decay.shape[1], log_decay.shape[1]))[1:]
    terms = jnp.where(later > earlier, log_decay[:, :, None], 0)
    return jnp.where(later >= earlier, jnp.exp(jnp.cumsum(terms, 1)), 0)


def _unit_triangular_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of `I` plus what `lower` has below its diagonal.

    Each round joins the inverses of neighbouring blocks on the diagonal. LAPACK's solver could not
    be exported with the rest, and a series of powers would cancel.
    """
    size = lower.shape[1]
    row, column = np.indices((1, size, size))[1:]

    def corners(block: int) -> jax.Array:
        is_corner = (row // block % 2 == 1) & (column // block == row // block - 1)
        return jnp.where(is_corner, lower, 0)

    inverse = (row == column).astype(lower.dtype) - corners(1)
    for power in range(1, (size - 1).bit_length()):
        inverse -= _einsum("nij,njk,nkl->nil", inverse, corners(2**power), inverse)
    return inverse
