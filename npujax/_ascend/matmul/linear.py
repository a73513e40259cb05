"""`linear` as Ascend has it."""

from __future__ import annotations

from typing import Any

import jax

from npujax._ascend.common import card
from npujax._ascend.common.description import (
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._ops.matmul.linear import check_inputs, linear, linear_backward


@ascend_operator
def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> jax.Array:
    """`input @ weight.T + bias`, where the float dtypes may differ.

    In JAX: `npujax.linear`.

    Args:
        input: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]` or `[1, out]`.

    Returns:
        `[..., out]`, rounded once to `input`'s dtype.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An array is not of floats, though Ascend's takes integers.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_linear(jnp.ones((1, 3)), jnp.ones((2, 3))))
        [[3. 3.]]
    """
    x, weight, bias = read(input, weight, bias)
    if getattr(bias, "ndim", None) == 2 and len(bias) == 1:
        bias = bias[0]
    wide = _in_one_dtype(input=x, weight=weight, bias=bias)
    check_inputs("input", *wide)
    return linear(*wide).astype(checks.dtype_of(x))


@ascend_operator
def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[jax.Array, jax.Array]:
    """The gradients of `npu_linear`.

    In JAX: `jax.vjp` of `npujax.linear`. The other arguments are those of
    `npujax.compat.npu_linear`.

    Args:
        grad: That of its result, in `input`'s dtype.

    Returns:
        `(grad_input, grad_weight)`, in the dtypes of `input` and `weight`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_linear_backward(jnp.ones((1, 1)), jnp.array([[2.0]]), jnp.array([[3.0]])))
        [[3.]] [[2.]]
    """
    grad, x, weight = read(grad, input, weight)
    wide_grad, wide_x, wide_weight = _in_one_dtype(grad=grad, input=x, weight=weight)
    check_inputs("input", wide_x, wide_weight, None)
    checks.floats(grad=grad)
    checks.shape("grad", grad, (*x.shape[:-1], weight.shape[0]), "", input=x, weight=weight)
    checks.same_dtype("grad", grad, "input", x)
    dx, dweight = linear_backward(wide_grad, wide_x, wide_weight)
    return dx.astype(checks.dtype_of(x)), dweight.astype(checks.dtype_of(weight))


def _in_one_dtype(**arrays: Any) -> list[Any]:
    given = {name: array for name, array in arrays.items() if array is not None}
    checks.floats(**given)
    if len({checks.dtype_of(array) for array in given.values()}) <= 1:
        return list(arrays.values())
    dtype = checks.compute_dtype(*given.values())
    return [None if array is None else array.astype(dtype) for array in arrays.values()]


def _limits(input: Any, weight: Any, bias: Any) -> None:
    """`input` and `weight` have two axes, and are float16, bfloat16 or float32. A card also takes
    integers. Here those are an error.
    """
    card.ranks(2, input=input, weight=weight)
    card.floats(input=input, weight=weight, bias=bias)


def _padding(input: Any) -> Padding:
    return by_token(input.shape[:-1], arguments=["input", "grad"], results=["y", "dx"])


OPERATORS = [
    Operator(npu_linear, Schema(["y"]), CardRules(_limits), Execution(_padding)),
    Operator(
        npu_linear_backward,
        Schema(["dx", "dweight"]),
        CardRules(adapted(_limits, bias=None)),
        Execution(_padding),
    ),
]
