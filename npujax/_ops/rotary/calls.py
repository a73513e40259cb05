"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.rotary.api import rotary_embedding, rotary_mul


def calls(size: Size) -> list[Call]:
    width, turned = 2 * size.head_width, size.even_head_width
    angles = dict.fromkeys(["cos", "sin"], (TOKENS, 1, width))
    return [
        Call(rotary_mul, {"x": (TOKENS, size.heads, width), **angles}, in_float32=[*angles]),
        # The last value of each head is not turned.
        Call(
            rotary_embedding,
            {"x": (TOKENS, size.heads, turned + 1), "table": (6, turned)},
            per_token={"positions": lambda tokens: (5 * tokens + 2) % 6},
        ),
    ]
