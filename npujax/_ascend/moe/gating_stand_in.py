"""The gates for the stand-in: the card's limits, and how a call is padded."""

from collections.abc import Iterator
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.moe import gating as ascend


def _limits(x: Any, bias: Any, **_: Any) -> None:
    """`x` is float16, bfloat16 or float32, and `bias` has that dtype. `E` is at most 2048."""
    card.floats(x=x)
    card.dtypes(card.dtype_name(x), bias=bias)
    card.ranks(2, x=x)
    card.require(x.shape[1] <= 2048, "E must be at most 2048", x.shape[1])


def _softmax_limits(x: Any, **_: Any) -> None:
    """`x` is float16, bfloat16 or float32."""
    card.floats(x=x)


def _backward_warnings(out_flag: bool, **_: Any) -> Iterator[str]:
    if not out_flag:
        yield "on a card the gradient of npu_moe_gating_top_k seems to need out_flag=True"


def _padding(x: Any, **_: Any) -> Padding:
    return by_token(x.shape[:1], arguments=["x"], results=["weights", "ids", "p"])


OPERATORS = [
    card.Operator(
        ascend.npu_moe_gating_top_k,
        "Tensor weights, Tensor ids, Tensor p",
        differentiable=1,
        limits=_limits,
        backward_warnings=_backward_warnings,
        padding=_padding,
    ),
    card.Operator(
        ascend.npu_moe_gating_top_k_softmax,
        "Tensor weights, Tensor ids, Tensor row_idx",
        differentiable=0,
        limits=_softmax_limits,
    ),
]
