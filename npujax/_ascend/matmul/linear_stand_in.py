"""`npu_linear` for the stand-in: the card's limits, and how a call is padded."""

from functools import partial
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.matmul import linear as ascend


def _limits(input: Any, weight: Any, bias: Any = None, **_: Any) -> None:
    """`input` and `weight` have two axes, and are float16, bfloat16 or float32. A card also takes
    integers.
    """
    card.ranks(2, input=input, weight=weight)
    card.floats(input=input, weight=weight, bias=bias)


def _padding(input: Any, **_: Any) -> Padding:
    return by_token(input.shape[:-1], arguments=["input", "grad"], results=["y", "dx"])


_operator = partial(card.Operator, limits=_limits, padding=_padding)
OPERATORS = [
    _operator(ascend.npu_linear, "Tensor y"),
    _operator(ascend.npu_linear_backward, "Tensor dx, Tensor dweight"),
]
