"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.loss.api import cross_entropy
from npujax._ops.loss.fused import linear_cross_entropy


def calls(size: Size) -> list[Call]:
    classes, smoothing = size.width, {"label_smoothing": 0.125}
    labels = {"labels": lambda tokens: tokens % classes}
    return [
        Call(
            cross_entropy,
            {"logits": (TOKENS, classes), "weight": (classes,)},
            smoothing,
            per_token=labels,
            positive=["weight"],
        ),
        Call(
            linear_cross_entropy,
            {"x": (TOKENS, size.outputs), "weight": (classes, size.outputs)},
            smoothing,
            {"logits_soft_cap": 3.0},
            per_token=labels,
            scales={"weight": 2 / size.outputs**0.5},
        ),
    ]
