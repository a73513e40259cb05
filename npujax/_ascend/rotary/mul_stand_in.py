"""`npu_rotary_mul` for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, Varying
from npujax._ascend.rotary import mul as ascend


def _limits(self: Any, r1: Any, r2: Any, **_: Any) -> None:
    """The tensors are float16, bfloat16 or float32, with three or four axes. `D` is below 896."""
    card.floats(self=self, r1=r1, r2=r2)
    card.ranks(3, 4, self=self)
    card.require(self.shape[-1] < 896, "D must be below 896", self.shape[-1])


def _padding(self: Any, **_: Any) -> Padding:
    layout = tuple(Varying([size], least=1) for size in self.shape[:-1])
    return Padding(dict.fromkeys(["self", "r1", "r2"], layout), {"y": layout})


OPERATORS = [card.Operator(ascend.npu_rotary_mul, "Tensor y", limits=_limits, padding=_padding)]
