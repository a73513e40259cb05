"""The gated delta rule in plain JAX, as a loop over the sequences' chunks.

The backward pass keeps only the state before each chunk, and differentiates one chunk at a time.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.spoiling import spoiled
from npujax._core.tiles import Tiles
from npujax._ops.recurrent import delta_chunk
from npujax._ops.recurrent.delta_chunk import Tokens

_CHUNK = 64


class Results(NamedTuple):
    out: jax.Array
    state: jax.Array


class Gradients(NamedTuple):
    tokens: Tokens
    state: jax.Array
    scale: jax.Array  # Its terms, one for each token and head.


def delta_rule_forward(
    tokens: Tokens, states: jax.Array, scale: jax.Array, lengths: jax.Array | None
) -> Results:
    if lengths is None:
        alone = partial(delta_rule_forward, scale=scale, lengths=_one_length(tokens))
        out, states = jax.vmap(alone)(tokens, states[:, None])
        return Results(out, states[:, 0])
    if len(lengths) == 0 or tokens.value.shape[0] == 0:
        return Results(jnp.zeros_like(tokens.value), states)
    chunks = Tiles(lengths, tokens.value.shape[0], _CHUNK)
    states, _, out = _run(chunks, tokens, states)
    out = chunks.join(scale * out).astype(tokens.value.dtype)
    return Results(out, spoiled(states, chunks.groups.is_bad))


def delta_rule_backward(
    tokens: Tokens, states: jax.Array, scale: jax.Array, lengths: jax.Array | None, grads: Results
) -> Gradients:
    if lengths is None:
        alone = jax.vmap(delta_rule_backward, (0, 0, None, None, 0))
        own_grads = Results(grads.out, grads.state[:, None])
        gradients = alone(tokens, states[:, None], scale, _one_length(tokens), own_grads)
        return gradients._replace(state=gradients.state[:, 0])
    if len(lengths) == 0 or tokens.value.shape[0] == 0:
        nothing = Tokens(*map(jnp.zeros_like, tokens))
        return Gradients(nothing, grads.state, nothing.beta)
    chunks = Tiles(lengths, tokens.value.shape[0], _CHUNK)
    _, states_before, _ = _run(chunks, tokens, states)

    def pull_back(dstates: jax.Array, step: tuple) -> tuple[jax.Array, Any]:
        number, state = step
        dout = chunks.one_tile(number, grads.out).astype(state.dtype)
        (_, out), pull = jax.vjp(_of_a_chunk, state, _widened(chunks, number, tokens, state))
        dstate, dtokens = pull((dstates[chunks.group[number]], scale * dout))
        return _with_state(chunks, number, dstates, dstate), (dtokens, (dout * out).sum(-1))

    steps = _numbers(chunks), states_before
    dstates, by_chunk = lax.scan(pull_back, grads.state, steps, reverse=True)
    dtokens, dscale = by_chunk
    pairs = zip(dtokens, tokens, strict=True)
    joined = Tokens(*(chunks.join(gradient).astype(like.dtype) for gradient, like in pairs))
    return Gradients(joined, spoiled(dstates, chunks.groups.is_bad), chunks.join(dscale))


def _one_length(batch: Tokens) -> jax.Array:
    return jnp.full(1, batch.value.shape[1], jnp.int32)


def _numbers(chunks: Tiles) -> jax.Array:
    return jnp.arange(chunks.group.shape[0], dtype=jnp.int32)


def _run(chunks: Tiles, tokens: Tokens, states: jax.Array) -> tuple[jax.Array, ...]:
    """The final states, and for each chunk the state before it and its unscaled output."""

    def advance(states: jax.Array, number: jax.Array) -> tuple[jax.Array, Any]:
        before = states[chunks.group[number]]
        after, out = _of_a_chunk(before, _widened(chunks, number, tokens, before))
        return _with_state(chunks, number, states, after), (before, out)

    states, by_chunk = lax.scan(advance, states, _numbers(chunks))
    states_before, out = by_chunk
    return states, states_before, out


def _widened(chunks: Tiles, number: jax.Array, tokens: Tokens, like: jax.Array) -> Tokens:
    """One chunk's tokens. Its padding is zeros, which leave a state as it is."""
    return Tokens(*(chunks.one_tile(number, array).astype(like.dtype) for array in tokens))


def _of_a_chunk(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    return delta_chunk.chunk(state, delta_chunk.with_all_heads(tokens))


def _with_state(chunks: Tiles, number: jax.Array, states: jax.Array, new: jax.Array) -> jax.Array:
    """The states, with that of the chunk's sequence replaced unless the chunk is all padding."""
    sequence = chunks.group[number]
    kept = jnp.where(chunks.is_row[number, 0], new, states[sequence])
    return lax.dynamic_update_index_in_dim(states, kept, sequence, 0)
