"""The causal convolution in plain JAX. `weight` and `bias` are in the dtype to compute in."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.segments import Segments, segments
from npujax._core.spoiling import spoiled


class Inputs(NamedTuple):
    x: jax.Array
    weight: jax.Array
    bias: jax.Array | None
    state: jax.Array


class Results(NamedTuple):
    y: jax.Array
    state: jax.Array


def conv_forward(inputs: Inputs, lengths: jax.Array | None) -> Results:
    dtype, wide = inputs.x.dtype, inputs.weight.dtype
    widened = inputs._replace(x=inputs.x.astype(wide), state=inputs.state.astype(wide))
    y, state = _batched(widened) if lengths is None else _packed(widened, lengths)
    return Results(y.astype(dtype), state.astype(dtype))


def conv_backward(inputs: Inputs, lengths: jax.Array | None, grads: Results) -> Inputs:
    _, pull = jax.vjp(partial(conv_forward, lengths=lengths), inputs)
    (gradients,) = pull(grads)
    return gradients


def _weighted(inputs: Inputs, windows: list[jax.Array]) -> jax.Array:
    """`windows` has, for each tap, the row that it meets at each token."""
    x, weight, bias, _ = inputs
    # Over a batch axis of 1, XLA would take ten times as long to sum the weight's gradient.
    rows = [lax.collapse(window, 0, -1) for window in windows]
    y = jnp.zeros_like(rows[0]) if bias is None else bias[None]
    for tap, own_rows in enumerate(rows):
        y += weight[tap][None] * own_rows
    return y.reshape(x.shape)


def _batched(inputs: Inputs) -> Results:
    length = inputs.x.shape[1]
    joined = jnp.concatenate([inputs.state, inputs.x], 1)
    windows = [joined[:, tap : tap + length] for tap in range(len(inputs.weight))]
    return Results(_weighted(inputs, windows), joined[:, length:])


def _packed(inputs: Inputs, lengths: jax.Array) -> Results:
    """What belongs to another sequence is selected away, since it may be NaN."""
    x, weight, _, state = inputs
    rows, history = x.shape[0], len(weight) - 1
    if len(lengths) == 0 or rows == 0:
        return Results(jnp.zeros_like(x), state)
    sequences = segments(lengths, rows)
    row = jnp.arange(rows, dtype=jnp.int32)
    sequence = sequences.of(row)
    is_used = (sequence < len(lengths))[:, None]
    position = row - sequences.starts.at[sequence].get(mode="clip")

    windows = []
    for tap in range(history):
        delay = history - tap
        from_x = jnp.pad(x, [(delay, 0), (0, 0)])[:rows]
        from_state = state.at[sequence, position + tap].get(mode="clip")
        windows.append(jnp.where((position >= delay)[:, None], from_x, from_state))
    y = _weighted(inputs, [jnp.where(is_used, window, 0) for window in (*windows, x)])
    y = spoiled(jnp.where(is_used, y, 0), sequences.bad_rows(rows))
    return Results(y, spoiled(_last_rows(x, state, sequences), sequences.is_bad))


def _last_rows(x: jax.Array, state: jax.Array, sequences: Segments) -> jax.Array:
    """Of each sequence's state and tokens, joined."""
    count, history, _ = state.shape
    if history == 0:
        return state
    sequence = jnp.arange(count, dtype=jnp.int32)[:, None]
    place = sequences.lengths[:, None] + jnp.arange(history, dtype=jnp.int32)[None, :]
    from_x = x.at[sequences.starts[:, None] + place - history].get(mode="clip")
    from_state = state.at[sequence, place].get(mode="clip")
    return jnp.where((place >= history)[:, :, None], from_x, from_state)
