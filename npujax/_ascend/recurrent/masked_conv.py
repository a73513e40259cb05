"""The causal convolution that Ascend has for training. Its tokens are `[L, B]`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.description import NO_BACKWARD, CardRules, Execution, Operator, Schema
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying
from npujax._core import checks
from npujax._ops.recurrent import conv


@ascend_operator
def npu_masked_causal_conv1d(
    input: Tensor, weight: Tensor, *, mask: Tensor | None = None
) -> jax.Array:
    """The causal convolution from a state of zeros, with some of its outputs set to zero.

    In JAX: `npujax.causal_conv1d`.

    Args:
        input: `[L, B, C]`, with the tokens **first**.
        weight: `[W, C]`.
        mask: `[B, L]` booleans. False zeroes that token's output. Its input still reaches the
            tokens after it.

    Returns:
        An array like `input`.

    Raises:
        ValueError: A shape is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.arange(1.0, 4).reshape(3, 1, 1), jnp.array([[1.0], [10.0], [100.0]])
        >>> mask = jnp.array([[True, False, True]])
        >>> print(npu_masked_causal_conv1d(x, weight, mask=mask).ravel())
        [100.   0. 321.]
    """
    x, weight, mask = read(input, weight, mask)
    _check(x, weight, mask)
    return _masked(x, weight, mask)


@ascend_operator
def npu_masked_causal_conv1d_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, *, mask: Tensor | None = None
) -> tuple[jax.Array, jax.Array]:
    """The gradients of `npu_masked_causal_conv1d`.

    In JAX: `jax.vjp` of `npujax.causal_conv1d`. The other arguments are those of
    `npujax.compat.npu_masked_causal_conv1d`.

    Args:
        grad_output: That of its result.

    Returns:
        `(grad_input, grad_weight)`.

    Raises:
        ValueError: A shape is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.full((1, 1, 1), 3.0), jnp.array([[1.0], [10.0]])
        >>> dx, dweight = npu_masked_causal_conv1d_backward(jnp.ones((1, 1, 1)), x, weight)
        >>> print(dx.ravel(), dweight.ravel())
        [10.] [0. 3.]
    """
    grad, x, weight, mask = read(grad_output, input, weight, mask)
    _check(x, weight, mask)
    checks.alike(input=x, grad_output=grad)
    checks.same_dtype("grad_output", grad, "input", x)
    return _gradients(grad, x, weight, mask)


def _check(x: Any, weight: Any, mask: Any) -> None:
    checks.floats(input=x)
    checks.rank("input", x, "L", "B", "C")
    conv.check_weight("input", x, weight)
    if mask is not None:
        checks.booleans("mask", mask)
        checks.shape("mask", mask, (x.shape[1], x.shape[0]), "[B, L]", input=x)


@jax.jit
def _masked(x: jax.Array, weight: jax.Array, mask: jax.Array | None) -> jax.Array:
    # As it lies, the batch is one sequence with more channels.
    length, batch, channels = x.shape
    side_by_side = x.reshape(1, length, batch * channels)
    wide_weight = weight.astype(checks.compute_dtype(weight))  # For its gradient's sum.
    y, _ = conv.causal_conv1d(side_by_side, jnp.tile(wide_weight, (1, batch)))
    y = y.reshape(x.shape)
    return y if mask is None else jnp.where(mask.T[:, :, None], y, 0)


@jax.jit
def _gradients(
    grad: jax.Array, x: jax.Array, weight: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    _, pull = jax.vjp(partial(_masked, mask=mask), x, weight)
    return pull(grad)


def limits(input: Any, weight: Any) -> None:
    """It needs an Ascend 950. The floats are all float16 or all bfloat16, and `W` is 3."""
    card.halves(input=input, weight=weight)
    card.require(weight.shape[:1] == (3,), "weight must have 3 taps", tuple(weight.shape))


def needs_950() -> Iterator[str]:
    yield "any input"


def _padding(input: Any) -> Padding:
    tokens = Varying(input.shape[:1])
    arguments: Any = {"input": (tokens,), "grad_output": (tokens,), "mask": (None, tokens)}
    return Padding(arguments, {"y": (tokens,), "grad_input": (tokens,)})


_RULES = CardRules(limits, needs_950=needs_950)
OPERATORS = [
    Operator(npu_masked_causal_conv1d, Schema(["y"]), _RULES, Execution(_padding)),
    Operator(
        npu_masked_causal_conv1d_backward,
        Schema(["grad_input", "grad_weight"]),
        _RULES,
        Execution(_padding),
        NO_BACKWARD,
    ),
]
