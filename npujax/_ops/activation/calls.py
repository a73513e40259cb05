"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.activation.api import fast_gelu, geglu, swiglu
from npujax._ops.activation.clipped import clipped_swiglu


def calls(size: Size) -> list[Call]:
    x = {"x": (TOKENS, size.width + size.width % 2)}
    numbers = {"alpha": 1.5, "limit": 0.75, "bias": 0.5}
    return [
        Call(clipped_swiglu, x, numbers, {"interleaved": True}),
        Call(swiglu, x),
        Call(geglu, x),
        Call(fast_gelu, x),
    ]
