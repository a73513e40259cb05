"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.norm.api import add_rms_norm, rms_norm


def calls(size: Size) -> list[Call]:
    epsilon, halves = {"epsilon": 0.125}, (2, size.width)  # A `gamma` may have several axes.
    summed = {"x": (TOKENS, *halves), "residual": (TOKENS, *halves), "gamma": halves}
    return [
        Call(rms_norm, {"x": (TOKENS, size.width), "gamma": (size.width,)}, epsilon),
        Call(add_rms_norm, summed, epsilon),
    ]
