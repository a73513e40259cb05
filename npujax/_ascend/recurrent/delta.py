"""The gated delta rule as Ascend has it. Its states are transposed: `[..., N, Dv, Dk]`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import required
from npujax._ascend.common.description import NO_BACKWARD, CardRules, Execution, Operator, Schema
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.kv_cache import in_place
from npujax._ascend.kv_cache.in_place import Rows
from npujax._core import checks
from npujax._core.checks import Number
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled
from npujax._ops.recurrent import delta, delta_chunk
from npujax._ops.recurrent.delta_chunk import Tokens

_MOST_TOKENS = 8  # In a sequence of the recurrent operator, on a card.


@ascend_operator
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Tensor | None = None,
    scale: Number | None = None,
    g: Tensor | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The gated delta rule on packed sequences. Every argument but `g` is required.

    In JAX: `npujax.gated_delta_rule`.

    Args:
        query: `[T, K, Dk]`.
        key: The same shape.
        value: `[T, N, Dv]`. All three have one dtype.
        beta: `[T, N]`.
        initial_state: `[B, N, Dv, Dk]`, which is the **transpose** of that function's. It is not
            written.
        actual_seq_lengths: `[B]` counts.
        scale: Of the output.
        g: `[T, N]`: the logarithm of the decay. None means 0.

    Returns:
        `(out, state)`, which are like `value` and `initial_state`.

    Raises:
        ValueError: A shape is wrong, or concrete lengths do not fit.
        TypeError: A dtype is wrong, or a required argument is None.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, state = jnp.ones((1, 1, 1)), jnp.zeros((1, 1, 1, 1))
        >>> given = {"beta": x[0] / 2, "initial_state": state, "actual_seq_lengths": [1]}
        >>> out, state = npu_chunk_gated_delta_rule(x, x, 4 * x, scale=3, **given)
        >>> print(out.ravel(), state.ravel())
        [6.] [2.]
    """
    query, key, value, beta, state, lengths, g = read(
        query, key, value, beta, initial_state, actual_seq_lengths, g
    )
    required(beta=beta, initial_state=state, actual_seq_lengths=lengths, scale=scale)
    tokens, lengths = _checked(query, key, value, g, beta, lengths)
    checks.floats(initial_state=state)
    expected = len(lengths), *_state_shape(tokens)
    checks.shape("initial_state", state, expected, "[B, N, Dv, Dk]", key=key, value=value)
    return _chunked(tokens, state, lengths, checks.number("scale", scale))


@jax.jit
def _chunked(tokens: Tokens, state: jax.Array, lengths: jax.Array, scale: Any) -> tuple:
    out, final = delta.gated_delta_rule(
        *tokens, initial_state=state.mT, lengths=lengths, scale=scale
    )
    return out, final.mT.astype(state.dtype)


def _checked(
    query: Any, key: Any, value: Any, g: Any, beta: Any, lengths: Any
) -> tuple[Tokens, Any]:
    checks.floats(query=query)
    checks.rank("query", query, "T", "K", "Dk")
    delta.check_heads(query, key, value)
    g = np.zeros(value.shape[:2], np.float32) if g is None else g
    beta = np.ones(value.shape[:2], np.float32) if beta is None else beta
    for name, gate in (("g", g), ("beta", beta)):
        checks.floats(**{name: gate})
        checks.shape(name, gate, value.shape[:2], "[T, N]", value=value)
    lengths = checks.lengths("actual_seq_lengths", lengths, len(query), "query")
    return Tokens(query, key, value, g, beta), lengths


def _state_shape(tokens: Tokens) -> tuple[int, ...]:
    return *tokens.value.shape[1:], tokens.key.shape[2]


@ascend_operator
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Written,
    *,
    beta: Tensor | None = None,
    scale: Number | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> tuple[Written, jax.Array]:
    """The gated delta rule for decoding, which stores the state after **each** token in a pool.

    In JAX: `npujax.gated_delta_rule`. The other arguments are those of
    `npujax.compat.npu_chunk_gated_delta_rule`. `scale`, the lengths and the slots are required.

    Args:
        state: The pool, `[P, N, Dv, Dk]`. Within a sequence the state is not rounded to its dtype.
        beta: None means 1.
        ssm_state_indices: `[T]`: the slot that gets each token's state.
        num_accepted_tokens: `[B]`, each from 1 to its sequence's length. A sequence starts from
            what is in the slot of its token with that number. None means its first.
        gk: `[T, N, Dk]`, added to `g`, so that each channel of the keys has a decay of its own.

    Returns:
        `(state, out)`. The stand-in returns only `out`, as a card does. A sequence with a traced
        slot or count that does not fit gives NaN, and writes nothing.

    Raises:
        IndexError: A concrete slot is not in the pool.
        ValueError: A shape is wrong, concrete counts do not fit, or `state` is read-only.
        TypeError: A dtype is wrong, or a required argument is None.

    Examples:
        >>> import numpy as np
        >>> x, pool = np.ones((1, 1, 1), np.float32), np.zeros((2, 1, 1, 1), np.float32)
        >>> where = {"actual_seq_lengths": [1], "ssm_state_indices": [1]}
        >>> _, out = npu_recurrent_gated_delta_rule(x, x, 4 * x, pool, scale=3, **where)
        >>> print(out.ravel(), pool.ravel())
        [12.] [0. 4.]
    """
    where = actual_seq_lengths, ssm_state_indices, num_accepted_tokens
    out, slots, states = _recurrent(query, key, value, state, beta, scale, *where, g, gk)
    (written,) = in_place.write(state=Rows(state, slots, states))
    return written, out


@ascend_operator
def npu_recurrent_gated_delta_rule_functional(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: Number | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`npu_recurrent_gated_delta_rule` on a copy of the pool.

    In JAX: `npujax.gated_delta_rule`. The other arguments are those of
    `npujax.compat.npu_recurrent_gated_delta_rule`.

    Returns:
        `(out, state)`.

    Raises:
        IndexError: A concrete slot is not in the pool.
        ValueError: A shape is wrong, or concrete counts do not fit.
        TypeError: A dtype is wrong, or a required argument is None.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, pool = jnp.ones((1, 1, 1)), jnp.zeros((2, 1, 1, 1))
        >>> given = {"actual_seq_lengths": [1], "ssm_state_indices": [1], "scale": 3}
        >>> out, pool = npu_recurrent_gated_delta_rule_functional(x, x, 4 * x, pool, **given)
        >>> print(out.ravel(), pool.ravel())
        [12.] [0. 4.]
    """
    where = actual_seq_lengths, ssm_state_indices, num_accepted_tokens
    out, slots, states = _recurrent(query, key, value, state, beta, scale, *where, g, gk)
    return out, in_place.with_rows(state, slots, states)


def _recurrent(
    query: Any,
    key: Any,
    value: Any,
    state: Written,
    beta: Any,
    scale: Any,
    actual_seq_lengths: Any,
    ssm_state_indices: Any,
    num_accepted_tokens: Any,
    g: Any,
    gk: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output, and each token's slot and state. A token that is not to be stored has slot -1."""
    query, key, value, beta, g, gk = read(query, key, value, beta, g, gk)
    lengths, slots, accepted = read(actual_seq_lengths, ssm_state_indices, num_accepted_tokens)
    required(scale=scale, actual_seq_lengths=lengths, ssm_state_indices=slots)
    tokens, lengths = _checked(query, key, value, g, beta, lengths)
    pool = in_place.described("state", state)
    checks.floats(state=pool)
    checks.rank("state", pool, "P", "N", "Dv", "Dk")
    expected = len(pool), *_state_shape(tokens)
    checks.shape("state", pool, expected, "[P, N, Dv, Dk]", key=key, value=value)
    if gk is not None:
        checks.floats(gk=gk)
        checks.shape("gk", gk, (*value.shape[:2], key.shape[2]), "[T, N, Dk]", key=key, value=value)
    slots = checks.as_int32(checks.integers("ssm_state_indices", slots))
    checks.shape("ssm_state_indices", slots, (len(query),), "[T]", query=query)
    accepted = _checked_accepted(accepted, lengths)
    if not checks.is_traced(lengths):
        used_slots = slots[: np.asarray(lengths).sum()]
        in_place.check_places("ssm_state_indices", used_slots, "state", len(pool))
    scale = checks.number("scale", scale)

    if 0 in (len(query), len(lengths)):
        return (
            jnp.zeros_like(value),
            jnp.zeros(0, jnp.int32),
            jnp.zeros((0, *expected[1:]), pool.dtype),
        )
    first_slots, is_bad = _starts(lengths, slots, accepted, len(pool))
    initial = in_place.read_rows(state, first_slots)
    return _scanned(tokens, gk, initial, lengths, slots, is_bad, scale)


def _checked_accepted(accepted: Any, lengths: Any) -> Any:
    if accepted is None:
        return np.ones(len(lengths), np.int32)
    accepted = checks.naturals("num_accepted_tokens", accepted)
    checks.shape("num_accepted_tokens", accepted, lengths.shape, "one for each sequence")
    is_concrete = not (checks.is_traced(accepted) or checks.is_traced(lengths))
    if is_concrete and _is_wrong_count(np.asarray(accepted), np.asarray(lengths)).any():
        raise ValueError(
            f"num_accepted_tokens must be from 1 to each sequence's length, {lengths}, got"
            f" {accepted}"
        )
    return accepted


def _is_wrong_count(accepted: Any, lengths: Any) -> Any:
    return (lengths > 0) & ((accepted < 1) | (accepted > lengths))


@jax.jit
def _starts(lengths: jax.Array, slots: jax.Array, accepted: jax.Array, pool_size: Any) -> tuple:
    """For each sequence, the slot that it starts from, and whether anything of it does not fit."""
    sequences = segments(lengths, len(slots))
    sequence = sequences.of(jnp.arange(len(slots), dtype=jnp.int32))
    is_outside = (slots < 0) | (slots >= pool_size)
    has_bad_slot = jnp.zeros(len(lengths), bool).at[sequence].max(is_outside, mode="drop")
    is_bad = sequences.is_bad | has_bad_slot | _is_wrong_count(accepted, lengths)
    return slots.at[sequences.starts + accepted - 1].get(mode="clip"), is_bad


@jax.jit
def _scanned(
    tokens: Tokens,
    gk: jax.Array | None,
    initial: jax.Array,
    lengths: jax.Array,
    slots: jax.Array,
    is_bad: jax.Array,
    scale: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    wide = checks.compute_dtype(*tokens, gk, initial)
    widened = delta_chunk.with_all_heads(Tokens(*(array.astype(wide) for array in tokens)))
    if gk is not None:
        widened = widened._replace(log_decay=widened.log_decay[:, :, None] + gk.astype(wide))
    sequences, rows = segments(lengths, len(slots)), jnp.arange(len(slots), dtype=jnp.int32)
    sequence = sequences.of(rows)
    is_used, is_first = sequence < len(lengths), rows == sequences.starts[sequence]
    initial_states = initial.astype(wide).mT

    def advance(state: jax.Array, step: tuple) -> tuple[jax.Array, tuple]:
        token, own_sequence, starts_here = step
        state = jnp.where(starts_here, initial_states[own_sequence], state)
        state, out = delta_chunk.step(state, token)
        return state, (out, state.mT)

    _, (out, states) = lax.scan(advance, initial_states[0], (widened, sequence, is_first))
    is_spoiled = is_used & is_bad[sequence]
    out = jnp.where(is_used[:, None, None], jnp.asarray(scale, wide) * out, 0)
    out = spoiled(out, is_spoiled).astype(tokens.value.dtype)
    return out, jnp.where(is_used & ~is_spoiled, slots, -1), states.astype(initial.dtype)


def _shared_limits(
    query: Any, key: Any, value: Any, beta: Any, g: Any, actual_seq_lengths: Any
) -> None:
    card.dtypes("bfloat16", query=query, key=key, value=value, beta=beta)
    card.dtypes("float32", g=g)
    card.dtypes("int32", actual_seq_lengths=actual_seq_lengths)


def _chunk_limits(
    query: Any, key: Any, value: Any, beta: Any, g: Any, actual_seq_lengths: Any, initial_state: Any
) -> None:
    """`g` is float32, the lengths are int32, and the other tensors are bfloat16. On an Ascend 950
    the state may also be float32.
    """
    _shared_limits(query, key, value, beta, g, actual_seq_lengths)
    card.dtypes("bfloat16", "float32", initial_state=initial_state)


def _chunk_needs_950(initial_state: Any) -> Iterator[str]:
    if initial_state is not None and card.dtype_name(initial_state) == "float32":
        yield "a float32 state"


def _recurrent_limits(
    query: Any, key: Any, value: Any, beta: Any, g: Any, actual_seq_lengths: Any, state: Any
) -> None:
    """`g` is float32, the state is bfloat16 or float32, and the lengths are int32, from 1 to 8.
    `query`, `key`, `value` and `beta` are bfloat16.
    """
    _shared_limits(query, key, value, beta, g, actual_seq_lengths)
    card.dtypes("bfloat16", "float32", state=state)
    if actual_seq_lengths is not None:
        lengths = actual_seq_lengths.flatten().tolist()
        fits = all(1 <= length <= _MOST_TOKENS for length in lengths)
        card.require(fits, f"actual_seq_lengths must be from 1 to {_MOST_TOKENS}", lengths)


def _chunk_padding(query: Any) -> Padding:
    return by_token(
        query.shape[:1], arguments=["query", "key", "value", "beta", "g"], results=["out"]
    )


def _check_lengths(query: Any, actual_seq_lengths: Any) -> None:
    if actual_seq_lengths is not None:
        checks.lengths("actual_seq_lengths", actual_seq_lengths, len(query), "query")


OPERATORS = [
    Operator(
        npu_chunk_gated_delta_rule,
        Schema(["out", "state"]),
        CardRules(_chunk_limits, needs_950=_chunk_needs_950),
        Execution(_chunk_padding, check=_check_lengths),
        NO_BACKWARD,
    ),
    Operator(
        npu_recurrent_gated_delta_rule,
        Schema(["out"], returns_written=False),
        CardRules(_recurrent_limits),
        Execution(computes=_recurrent, finds_rows=True),
        NO_BACKWARD,
    ),
    Operator(
        npu_recurrent_gated_delta_rule_functional,
        Schema(["out", "state"]),
        CardRules(_recurrent_limits),
        autograd=NO_BACKWARD,
    ),
]
