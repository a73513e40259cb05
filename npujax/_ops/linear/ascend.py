"""`linear` as Ascend has it."""

from typing import Any

import jax

from npujax._core import card, checks
from npujax._core.out import Tensor, read
from npujax._ops.linear.api import check_inputs, linear, linear_backward


def npu_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> jax.Array:
    """`npujax.linear`."""
    arrays = read(input, weight, bias)
    check_inputs("input", *arrays)
    return linear(*arrays)


def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[jax.Array, jax.Array]:
    """`(grad_input, grad_weight)`, given the gradient of `npu_linear`'s result."""
    grad, x, weight = read(grad, input, weight)
    check_inputs("input", x, weight, None)
    checks.floats(grad=grad)
    checks.shape("grad", grad, (*x.shape[:-1], weight.shape[0]), "", input=x, weight=weight)
    checks.same_dtype("grad", grad, "input", x)
    return linear_backward(grad, x, weight)


def _limits(input: Any, weight: Any, **_: Any) -> None:
    card.ranks(2, input=input, weight=weight)
    card.dtypes("float16", "float32", input=input)


OPERATORS = [
    card.Operator("npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", _limits),
    card.Operator(
        "npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)", _limits
    ),
]
