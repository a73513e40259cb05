"""`npu_cross_entropy_loss` for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

from npujax._core import card
from npujax._core.padding import Padding, by_token
from npujax._ops.loss import ascend


def _limits(input: Any, target: Any, weight: Any, **_: Any) -> None:
    """`input` is float16, bfloat16 or float32, and has at most 200000 rows. `target` is int64 and
    in `[0, C)`, so it **cannot hold -100**. `weight` is float32.
    """
    card.floats(input=input)
    card.ranks(2, input=input)
    card.dtypes("int64", target=target)
    card.dtypes("float32", weight=weight)
    rows, classes = input.shape
    card.require(rows <= 200_000, "N must be at most 200000", rows)
    outside = target[(target < 0) | (target >= classes)].tolist()
    card.require(not outside, f"target must be in [0, {classes})", outside and outside[0])


def _gradient_limits(
    input: Any, weight: Any, reduction: str, ignore_index: int, label_smoothing: float, **_: Any
) -> None:
    """If `input` needs a gradient there is no smoothing, and the mean takes no `weight` or
    `ignore_index`.
    """
    if not input.requires_grad:
        return
    rule = "where input requires a gradient, "
    card.require(label_smoothing == 0, rule + "label_smoothing must be 0", label_smoothing)
    if reduction == "mean":
        card.require(weight is None, rule + "the mean takes no weight", "one")
        card.require(ignore_index == -100, rule + "the mean takes no ignore_index", ignore_index)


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
        gradient_limits=_gradient_limits,
    )
]
