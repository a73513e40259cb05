"""The Adam operators for the stand-in: the card's limits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from npujax._ascend import adam as ascend
from npujax._ascend.common import card


def _bert_limits(grad: Any, out: list[Any], **_: Any) -> None:
    """All four tensors are float16, or all are float32."""
    var, m, v = out
    card.dtypes("float16", "float32", var=var)
    card.dtypes(card.dtype_name(var), m=m, v=v, grad=grad)


def _adam_w_warnings(grad: Any, out: list[Any], **_: Any) -> Iterator[str]:
    return card.float64_warnings("npu_apply_adam_w", *out, grad)


_operator = partial(card.Operator, out_names=("var", "m", "v"))
OPERATORS = [
    _operator(ascend.npu_apply_adam),
    _operator(ascend.npu_apply_adam_w, warnings=_adam_w_warnings),
    _operator(ascend.npu_bert_apply_adam, limits=_bert_limits, types={"adam_mode": "int"}),
]
