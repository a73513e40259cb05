"""`causal_conv1d`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.recurrent import passes, sequences
from npujax._ops.recurrent.conv_formula import Inputs, Results


@takes_wrapped_arrays
def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    initial_state: Array | None = None,
    lengths: Indices | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Mixes each channel with its own last few values, rounded once.

        z    = concatenate(initial_state, x)
        y[t] = bias + sum of weight[i] * z[t + i]

    So the **last** tap meets the current token. No activation follows.

    Args:
        x: `[B, L, C]`, or `[T, C]` with `lengths`.
        weight: `[W, C]`, in any float dtype. PyTorch's `[C, 1, W]` is `weight[:, 0].T` here.
        bias: `[C]`, in any float dtype.
        initial_state: `[B, W - 1, C]`, in the dtype of `x`: the tokens before these. None means
            zeros.
        lengths: As in `gated_delta_rule`.

    Returns:
        `(y, state)`. `y` is like `x`. `state` is the last `W - 1` rows of each sequence's `z`,
        and is the `initial_state` for the tokens that follow.

    Raises:
        ValueError: The shapes do not fit, or concrete lengths are negative or total more than `T`.
        TypeError: An argument is not an array of floats, or dtypes that must be one differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.array([[[3.0], [4.0]]]), jnp.array([[1.0], [10.0], [100.0]])
        >>> y, state = causal_conv1d(x, weight, initial_state=jnp.array([[[1.0], [2.0]]]))
        >>> print(y.ravel(), state.ravel())
        [321. 432.] [3. 4.]
    """
    checks.floats(x=x)
    lengths = sequences.checked_lengths(lengths, "x", x, "C")
    check_weight("x", x, weight)
    if bias is not None:
        checks.floats(bias=bias)
        checks.shape("bias", bias, x.shape[-1:], "[C]", x=x)
    if initial_state is not None:
        checks.floats(initial_state=initial_state)
        expected = _state_shape(x, weight, lengths)
        checks.shape("initial_state", initial_state, expected, "[B, W - 1, C]", weight=weight)
        checks.same_dtype("initial_state", initial_state, "x", x)
    return _jitted_conv(x, weight, bias, initial_state, lengths)


def check_weight(name: str, x: Array, weight: Array) -> None:
    """`name` is what the caller calls `x`."""
    checks.floats(weight=weight)
    checks.rank("weight", weight, "W", "C")
    expected = max(weight.shape[0], 1), x.shape[-1]
    checks.shape("weight", weight, expected, "[W, C], with at least one tap", **{name: x})


def _state_shape(x: Array, weight: Array, lengths: Array | None) -> tuple[int, ...]:
    return sequences.count_of(x, lengths), weight.shape[0] - 1, x.shape[-1]


def _forward_and_save(inputs: Inputs, lengths: jax.Array | None) -> tuple[Results, tuple]:
    return passes.conv_forward(inputs, lengths), (inputs, lengths)


def _pullback(saved: tuple, grads: Results) -> tuple[Inputs, None]:
    return passes.conv_backward(*saved, grads), None


_conv = with_gradient_rule(passes.conv_forward, _forward_and_save, _pullback)


@jax.jit
def _jitted_conv(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    state: jax.Array | None,
    lengths: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    wide = checks.compute_dtype(x, weight, bias)
    weight, bias = jax.tree.map(lambda array: array.astype(wide), (weight, bias))

    def run(x: jax.Array, weight: jax.Array, bias: Any, state: Any, lengths: Any) -> tuple:
        if state is None:
            state = jnp.zeros(_state_shape(x, weight, lengths), x.dtype)
        return tuple(_conv(*vary_alike((Inputs(x, weight, bias, state), lengths))))

    spec = spec_of(x)
    batch_spec = spec[0] if lengths is None else None
    specs = PartitionSpec(*spec), PartitionSpec(batch_spec, None, spec[-1])
    return automatically_sharded(run, specs, x, weight, bias, state, lengths)
