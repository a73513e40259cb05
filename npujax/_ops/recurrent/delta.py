"""`gated_delta_rule`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import automatically_sharded, gradient_of, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.recurrent import passes, sequences
from npujax._ops.recurrent.delta_chunk import Tokens
from npujax._ops.recurrent.delta_formula import Results


@takes_wrapped_arrays
def gated_delta_rule(
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array,
    *,
    initial_state: Array | None = None,
    lengths: Indices | None = None,
    scale: Number | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The linear attention of Qwen3-Next and Qwen3.5, which keeps a matrix in place of a cache.

    Each head has a state `S`, and for each token in turn:

        S   = exp(log_decay) * S
        S  += outer(key, beta * (value - key @ S))
        out = scale * query @ S

    Nothing is normalized. The tokens are worked on in chunks of up to 64, so a NaN may also spoil
    the outputs that come before it in its chunk. It reaches no other sequence.

    Args:
        query: `[B, L, K, Dk]`. With `lengths`, the tokens of every argument are one axis, `[T]`.
        key: The same shape.
        value: `[B, L, N, Dv]`. `K` divides `N`, and head `n` reads key head `n // (N // K)`. All
            three have one dtype.
        log_decay: `[B, L, N]`, in any float dtype. It may be `-inf`, which forgets everything.
        beta: `[B, L, N]`, in any float dtype.
        initial_state: `[B, N, Dk, Dv]`, in any float dtype. None means zeros.
        lengths: `[B]` counts, for sequences that lie end to end. An empty one keeps its state, and
            rows past their total give zeros. If traced ones are negative or total more than `T`,
            the results are NaN from the sequence that does not fit onward.
        scale: None means `Dk ** -0.5`.

    Returns:
        `(out, state)`. `out` is like `value`. `state` is `[B, N, Dk, Dv]`, in at least float32,
        and is the `initial_state` for the tokens that follow.

    Raises:
        ValueError: The shapes do not fit, or concrete lengths are negative or total more than `T`.
        TypeError: An argument is not an array of floats, or dtypes that must be one differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> query = jnp.array([[[1.0, 0.0]], [[1.0, 1.0]]])
        >>> key = jnp.array([[[1.0, 0.0]], [[0.6, 0.8]]])
        >>> value, half = jnp.array([[[4.0]], [[2.6]]]), jnp.full((2, 1), 0.5)
        >>> arrays = query, key, value, jnp.log(half), half
        >>> out, state = gated_delta_rule(*arrays, lengths=[2], scale=1)
        >>> with jnp.printoptions(precision=3):
        ...     print(out.ravel(), state.ravel())
        [2.  2.4] [1.6 0.8]
    """
    checks.floats(query=query, log_decay=log_decay, beta=beta)
    lengths = sequences.checked_lengths(lengths, "query", query, "K", "Dk")
    check_heads(query, key, value)
    for name, gate in (("log_decay", log_decay), ("beta", beta)):
        checks.shape(name, gate, value.shape[:-1], "one for each token and head", value=value)
    if initial_state is not None:
        checks.floats(initial_state=initial_state)
        expected = _state_shape(key, value, lengths)
        checks.shape("initial_state", initial_state, expected, "[B, N, Dk, Dv]", value=value)
    scale = max(key.shape[-1], 1) ** -0.5 if scale is None else checks.number("scale", scale)
    scale = checks.narrow(scale, checks.compute_dtype(value, log_decay, beta, initial_state))
    return _jitted_delta_rule((query, key, value, log_decay, beta), initial_state, scale, lengths)


def check_heads(query: Array, key: Array, value: Array) -> None:
    """The rank of `query` is already checked."""
    checks.alike(query=query, key=key)
    checks.floats(value=value)
    checks.same_dtype("key", key, "query", query)
    checks.same_dtype("value", value, "query", query)
    if value.ndim != query.ndim or value.shape[:-2] != query.shape[:-2]:
        raise ValueError(
            f"value must have the tokens of query, {query.shape[:-2]}, and then [N, Dv], got"
            f" {value.shape}"
        )
    heads, key_heads = value.shape[-2], key.shape[-2]
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"the {key_heads} heads of key must divide the {heads} heads of value")


def _state_shape(key: Array, value: Array, lengths: Array | None) -> tuple[int, ...]:
    return sequences.count_of(value, lengths), value.shape[-2], key.shape[-1], value.shape[-1]


def _forward_and_save(*arguments: Any) -> tuple[Results, tuple]:
    return passes.delta_forward(*arguments), arguments


def _pullback(saved: tuple, grads: Results) -> tuple:
    _, _, scale, _ = saved
    gradients = passes.delta_backward(*saved, grads)
    return gradients.tokens, gradients.state, gradient_of(scale, gradients.scale), None


_delta_rule = with_gradient_rule(passes.delta_forward, _forward_and_save, _pullback)


@jax.jit
def _jitted_delta_rule(
    arrays: tuple[jax.Array, ...],
    state: jax.Array | None,
    scale: jax.Array,
    lengths: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    query, key, value, log_decay, beta = arrays
    wide = scale.dtype
    tokens = Tokens(query, key, value, log_decay.astype(wide), beta.astype(wide))

    def run(tokens: Tokens, state: Any, scale: jax.Array, lengths: Any) -> tuple:
        shape = _state_shape(key, value, lengths)
        state = jnp.zeros(shape, wide) if state is None else state.astype(wide)
        return tuple(_delta_rule(*vary_alike((tokens, state, scale, lengths))))

    spec = spec_of(value)
    batch_spec = spec[0] if lengths is None else None
    specs = PartitionSpec(*spec), PartitionSpec(batch_spec, spec[-2], None, spec[-1])
    return automatically_sharded(run, specs, tokens, state, scale, lengths)
