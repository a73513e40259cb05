"""The rearranging operators for the stand-in: the card's limits."""

from typing import Any

from npujax._ascend import rearranging as ascend
from npujax._ascend.common import card


def _product_limits(input: Any, **_: Any) -> None:
    """The tensors are float16, bfloat16 or float32."""
    card.floats(input=input)


def _pack_limits(self: Any, **_: Any) -> None:
    """The input is float16 or float32."""
    card.dtypes("float16", "float32", self=self)


OPERATORS = [
    card.Operator(ascend.npu_confusion_transpose, "Tensor y"),
    card.Operator(
        ascend.npu_transpose_batchmatmul, "Tensor y", differentiable=0, limits=_product_limits
    ),
    card.Operator(ascend.npu_sign_bits_pack, "Tensor y", differentiable=0, limits=_pack_limits),
    card.Operator(
        ascend.npu_sign_bits_unpack, "Tensor y", types={"dtype": "ScalarType"}, differentiable=0
    ),
]
