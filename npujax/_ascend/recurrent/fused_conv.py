"""The causal convolution that Ascend has for serving, with a pool of the sequences' last tokens."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import between_starts, out_of_scope, require_mode, required
from npujax._ascend.common.description import NO_BACKWARD, CardRules, Execution, Operator, Schema
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.kv_cache import in_place
from npujax._ascend.kv_cache.in_place import Rows
from npujax._ascend.recurrent import masked_conv
from npujax._core import checks
from npujax._core.segments import Segments, segments
from npujax._core.spoiling import spoiled
from npujax._ops.recurrent import conv


class _Sequences(NamedTuple):
    """Each is `[B]` integers."""

    lengths: Any
    lines: Any
    accepted: Any | None
    computed: Any | None


class _Options(NamedTuple):
    pad_line: int
    pool_size: int
    is_pangu: bool
    adds_x: bool


@ascend_operator
def npu_fused_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    conv_states: Written,
    *,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    initial_state_mode: Tensor | None = None,
    bias: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    activation: str | None = "None",
    pad_slot_id: int = -1,
    run_mode: int = 0,
    residual_connection: int = 0,
    max_query_len: int = -1,
    num_computed_tokens: Tensor | None = None,
    block_idx_first_scheduled_token: None = None,
    block_idx_last_scheduled_token: None = None,
    initial_state_idx: None = None,
    block_size: int = 128,
    conv_mode: str = "default",
) -> tuple[Written, jax.Array]:
    """The causal convolution, where each sequence keeps its last tokens in a line of a pool.

    In JAX: `npujax.causal_conv1d`.

    A sequence's *history* is `W - 1` zeros if its `num_computed_tokens` is 0. Otherwise it is the
    first `num_accepted_tokens + W - 2` rows of its line or, without that argument, the whole line.
    The history and `x` are joined, and as many of the last rows as fit go to the line's **end**.

    Args:
        x: `[T, C]` with `query_start_loc`, or `[B, L, C]`.
        weight: `[W, C]`.
        conv_states: The pool, `[P, R, C]`, in the dtype of `x`. `R` is at least `W - 1`.
        query_start_loc: `[B + 1]` running totals of the lengths, which start with 0.
        cache_indices: `[B]`: each sequence's line. None means its own number.
        initial_state_mode: It has no effect.
        bias: It has **no effect**, as Ascend's manual says.
        num_accepted_tokens: `[B]` counts, from 1 to `R - W + 2`.
        activation: It has **no effect** either.
        pad_slot_id: A sequence with this line is skipped, and gives zeros.
        run_mode: It has no effect.
        residual_connection: 1 adds `x` to the result.
        max_query_len: It has no effect.
        num_computed_tokens: `[B]` counts of the tokens before these.
        block_size: It has no effect.
        conv_mode: "default", or "pangu", which zeroes the convolution at each sequence's first
            `W - 1` tokens. Those that were computed before count towards them.

    Returns:
        `(conv_states, y)`, where `y` is like `x`. The stand-in returns only `y`, as a card does. A
        sequence with a traced line or count that does not fit gives NaN, and writes nothing.

    Raises:
        IndexError: A concrete line is not in the pool.
        ValueError: A shape or an option is wrong, concrete counts do not fit, or `conv_states` is
            read-only.
        TypeError: A dtype is wrong.
        NotImplementedError: The prefix cache, which is `cache_indices` with two axes,
            `block_idx_first_scheduled_token`, `block_idx_last_scheduled_token` and
            `initial_state_idx`.

    Examples:
        >>> import numpy as np
        >>> x, weight = np.float32([[[4], [5]]]), np.float32([[1], [10], [100]])
        >>> pool = np.float32([[[1], [2], [3]]])
        >>> _, y = npu_fused_causal_conv1d(x, weight, pool)
        >>> print(y.ravel(), pool.ravel())
        [432. 543.] [3. 4. 5.]
    """
    y, lines, contents = _convolve(
        x,
        weight,
        conv_states,
        query_start_loc,
        cache_indices,
        num_accepted_tokens,
        num_computed_tokens,
        pad_slot_id,
        residual_connection,
        conv_mode,
        block_idx_first_scheduled_token,
        block_idx_last_scheduled_token,
        initial_state_idx,
    )
    (written,) = in_place.write(conv_states=Rows(conv_states, lines, contents))
    return written, y


def _convolve(
    x: Any,
    weight: Any,
    conv_states: Written,
    query_start_loc: Any,
    cache_indices: Any,
    num_accepted_tokens: Any,
    num_computed_tokens: Any,
    pad_slot_id: Any,
    residual_connection: Any,
    conv_mode: Any,
    block_idx_first_scheduled_token: Any,
    block_idx_last_scheduled_token: Any,
    initial_state_idx: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The result, and each sequence's line and its new contents. A skipped one has line -1."""
    out_of_scope(
        block_idx_first_scheduled_token=block_idx_first_scheduled_token,
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
    )
    x, weight = read(x, weight)
    pool = in_place.described("conv_states", conv_states)
    _check_floats(x, weight, pool)
    options = _Options(
        pad_line=checks.whole("pad_slot_id", pad_slot_id, -(2**31), 2**31 - 1),
        pool_size=len(pool),
        is_pangu=checks.choice("conv_mode", conv_mode, "default", "pangu") == "pangu",
        adds_x=require_mode("residual_connection", residual_connection, 0, 1) == 1,
    )
    integers = read(query_start_loc, cache_indices, num_accepted_tokens, num_computed_tokens)
    sequences = _checked_sequences(x, *integers)
    if not checks.is_traced(sequences.lines):
        is_used = np.asarray(sequences.lines) != options.pad_line
        in_place.check_places("cache_indices", sequences.lines[is_used], "conv_states", len(pool))
        _check_accepted(sequences.accepted, is_used, most=pool.shape[1] - len(weight) + 2)
    if x.size == 0 or len(sequences.lines) == 0:
        return jnp.zeros_like(x), jnp.zeros(0, jnp.int32), jnp.zeros((0, *pool.shape[1:]), x.dtype)
    contents = in_place.read_rows(conv_states, sequences.lines)
    return _jitted_convolve(x, weight, contents, sequences, options)


def _check_floats(x: Any, weight: Any, pool: Any) -> None:
    checks.floats(x=x, conv_states=pool)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape [T, C] or [B, L, C], got {x.shape}")
    conv.check_weight("x", x, weight)
    checks.rank("conv_states", pool, "P", "R", "C")
    expected = len(pool), max(pool.shape[1], len(weight) - 1), x.shape[-1]
    checks.shape("conv_states", pool, expected, "[P, R, C], with R at least W - 1", weight=weight)
    checks.same_dtype("conv_states", pool, "x", x)


def _lengths(x: Any, starts: Any) -> Any:
    """A batch has its own, whatever `starts` holds."""
    stated = None if starts is None else between_starts("query_start_loc", starts)
    if x.ndim == 3:
        return np.full(x.shape[0], x.shape[1], np.int32)
    required(query_start_loc=stated)
    return checks.lengths("query_start_loc", stated, len(x), "x")


def _checked_sequences(x: Any, starts: Any, lines: Any, accepted: Any, computed: Any) -> _Sequences:
    lengths = _lengths(x, starts)
    lines = np.arange(len(lengths)) if lines is None else checks.integers("cache_indices", lines)
    if lines.ndim == 2:
        raise NotImplementedError("cache_indices with two axes, a prefix cache, is not implemented")

    def one_for_each(name: str, values: Any) -> Any:
        checks.shape(name, values, lengths.shape, "one for each sequence")
        return checks.as_int32(values)

    def counts(name: str, values: Any) -> Any:
        return None if values is None else one_for_each(name, checks.naturals(name, values))

    accepted = counts("num_accepted_tokens", accepted)
    computed = counts("num_computed_tokens", computed)
    return _Sequences(lengths, one_for_each("cache_indices", lines), accepted, computed)


def _check_accepted(accepted: Any, is_used: np.ndarray, most: int) -> None:
    if accepted is None or checks.is_traced(accepted):
        return
    used = np.asarray(accepted)[is_used]
    if ((used < 1) | (used > most)).any():
        raise ValueError(f"num_accepted_tokens must be from 1 to {most}, got {accepted}")


@partial(jax.jit, static_argnums=4)
def _jitted_convolve(
    x: jax.Array, weight: jax.Array, contents: jax.Array, given: _Sequences, options: _Options
) -> tuple[jax.Array, jax.Array, jax.Array]:
    tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    sequences, delay = segments(given.lengths, len(tokens)), len(weight) - 1
    history, known = _history(contents, given, delay)
    is_skipped = given.lines == options.pad_line
    is_wrong = (given.lines < 0) | (given.lines >= options.pool_size)
    is_wrong |= (known < delay) | (known > contents.shape[1])
    if given.computed is not None:
        is_wrong |= given.computed < 0
    is_bad = sequences.is_bad | (is_wrong & ~is_skipped)

    if options.adds_x:  # Through the last tap, so that the sum is rounded once.
        weight = weight.astype(checks.compute_dtype(weight)).at[-1].add(1)
    state = _rows_at(history, _last_places(known, delay))
    y, _ = conv.causal_conv1d(tokens, weight, initial_state=state, lengths=given.lengths)

    row = jnp.arange(len(tokens), dtype=jnp.int32)
    sequence = sequences.of(row)
    if options.is_pangu:
        earlier = 0 if given.computed is None else jnp.minimum(given.computed, delay)[sequence]
        is_early = earlier + row - sequences.starts[sequence] < delay
        y = jnp.where(is_early[:, None], tokens if options.adds_x else 0, y)
    is_used = sequence < len(given.lines)
    y = jnp.where((is_used & ~is_skipped[sequence])[:, None], y, 0)
    y = spoiled(y, is_used & is_bad[sequence]).reshape(x.shape)
    lines = jnp.where(is_skipped | is_bad, -1, given.lines)
    return y, lines, _new_contents(contents, history, known, tokens, sequences)


def _history(contents: jax.Array, given: _Sequences, delay: int) -> tuple[jax.Array, jax.Array]:
    """Each sequence's history, at the start of an array like its line, and how many rows it has."""
    whole_line = jnp.full(len(contents), contents.shape[1], jnp.int32)
    known = whole_line if given.accepted is None else given.accepted + (delay - 1)
    if given.computed is None:
        return contents, known
    is_new = given.computed == 0
    return jnp.where(is_new[:, None, None], 0, contents), jnp.where(is_new, delay, known)


def _last_places(ends: jax.Array, count: int) -> jax.Array:
    return ends[:, None] + jnp.arange(-count, 0, dtype=jnp.int32)[None, :]


def _rows_at(lines: jax.Array, places: jax.Array) -> jax.Array:
    return jnp.take_along_axis(lines, places[:, :, None], 1, mode="clip")


def _new_contents(
    contents: jax.Array,
    history: jax.Array,
    known: jax.Array,
    tokens: jax.Array,
    sequences: Segments,
) -> jax.Array:
    place = _last_places(known + sequences.lengths, contents.shape[1])  # In history and then `x`.
    position = place - known[:, None]
    from_x = tokens.at[sequences.starts[:, None] + position].get(mode="clip")
    joined = jnp.where((position >= 0)[:, :, None], from_x, _rows_at(history, place))
    return jnp.where((place >= 0)[:, :, None], joined, contents)


def _limits(x: Any, weight: Any, conv_states: Any, query_start_loc: Any) -> None:
    """It needs an Ascend 950. The floats are all float16 or all bfloat16, `query_start_loc` is
    int32, and `W` is 3.
    """
    card.halves(x=x, conv_states=conv_states)
    masked_conv.limits(x, weight)
    card.dtypes("int32", query_start_loc=query_start_loc)


OPERATORS = [
    Operator(
        npu_fused_causal_conv1d,
        Schema(["y"], returns_written=False),
        CardRules(_limits, needs_950=masked_conv.needs_950),
        Execution(computes=_convolve, finds_rows=True),
        NO_BACKWARD,
    )
]
