"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.sampling.api import top_k_top_p


def calls(size: Size) -> list[Call]:
    return [Call(top_k_top_p, {"logits": (TOKENS, size.width + 1)}, {"p": 0.75}, {"k": 4})]
