"""`npu_top_k_top_p` for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

from npujax._ascend import sampling as ascend
from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, Varying


def _limits(logits: Any, p: Any, k: Any) -> None:
    """`logits` is float16, bfloat16 or float32, `p` has that dtype, and `k` is int32."""
    card.floats(logits=logits)
    card.dtypes(card.dtype_name(logits), p=p)
    card.dtypes("int32", k=k)


def _padding(logits: Any, **_: Any) -> Padding:
    rows = (Varying(logits.shape[:1], least=1),)
    return Padding(dict.fromkeys(["logits", "p", "k"], rows), {"kept": rows}, {"k": 1})


OPERATORS = [
    card.Operator(
        ascend.npu_top_k_top_p, "Tensor kept", differentiable=0, limits=_limits, padding=_padding
    )
]
