"""`npu_cross_entropy_loss` for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

from npujax._ascend import loss as ascend
from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, by_token


def _limits(input: Any, target: Any, weight: Any, ignore_index: int, **_: Any) -> None:
    """`input` is float16, bfloat16 or float32, and has at most 200000 rows. `target` is int64 and
    in `[0, C)`, or `ignore_index`. `weight` is float32.
    """
    card.floats(input=input)
    card.ranks(2, input=input)
    card.dtypes("int64", target=target)
    card.dtypes("float32", weight=weight)
    rows, classes = input.shape
    card.require(rows <= 200_000, "N must be at most 200000", rows)
    labels = target[target != ignore_index]
    outside = labels[(labels < 0) | (labels >= classes)].tolist()
    rule = f"target must be in [0, {classes}), or ignore_index"
    card.require(not outside, rule, outside and outside[0])


def _padding(input: Any, reduction: str, ignore_index: int, **_: Any) -> Padding:
    return by_token(
        input.shape[:-1],
        arguments=["input", "target"],
        results=["loss", "log_prob"] if reduction == "none" else ["log_prob"],
        fills={"target": ignore_index},
    )


OPERATORS = [
    card.Operator(
        ascend.npu_cross_entropy_loss,
        "Tensor loss, Tensor log_prob, Tensor zloss, Tensor lse_for_zloss",
        differentiable=1,
        limits=_limits,
        padding=_padding,
    )
]
