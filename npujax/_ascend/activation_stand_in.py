"""The activations for the stand-in: the card's limits, and how a call is padded."""

from functools import partial
from typing import Any

from npujax._ascend import activation as ascend
from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, Varying, by_token


def _limits(self: Any, **_: Any) -> None:
    """The input is float16, bfloat16 or float32."""
    card.floats(self=self)


def _swiglu_limits(self: Any, **_: Any) -> None:
    """The input is float16, bfloat16 or float32, and is not empty."""
    card.floats(self=self)
    card.not_empty(self, "self")


def _elementwise_padding(self: Any, **_: Any) -> Padding:
    return by_token(self.shape, arguments=["self", "grad_output"], results=["y", "dx"])


def _halving_padding(self: Any, dim: int, **_: Any) -> Padding | None:
    if not -self.ndim <= dim < self.ndim:
        return None
    axis = dim % self.ndim
    before, after = Varying(self.shape[:axis]), Varying(self.shape[axis + 1 :], least=1)
    layout = (before, None, after) if axis else (None, after)
    arguments = dict.fromkeys(["self", "grad_output"], layout)
    results = dict.fromkeys(["y", "gelu", "dx"], layout)
    return Padding(arguments, results, changes={"dim": layout.index(None)})


def _clipped_limits(x: Any, **_: Any) -> None:
    """The input is float16, bfloat16 or float32."""
    card.floats(x=x)


def _clipped_padding(x: Any, dim: int, **_: Any) -> Padding | None:
    return by_token(x.shape[:-1], arguments=["x"], results=["y"]) if dim == -1 else None


_elementwise = partial(card.Operator, limits=_limits, padding=_elementwise_padding)
_halving = partial(card.Operator, limits=_swiglu_limits, padding=_halving_padding)
OPERATORS = [
    _halving(ascend.npu_swiglu, "Tensor y"),
    _halving(ascend.npu_swiglu_backward, "Tensor dx"),
    _halving(ascend.npu_geglu, "Tensor y, Tensor gelu", limits=_limits, differentiable=1),
    _elementwise(ascend.npu_gelu, "Tensor y"),
    _elementwise(ascend.npu_gelu_backward, "Tensor dx"),
    _elementwise(ascend.npu_fast_gelu, "Tensor y"),
    _elementwise(ascend.fast_gelu, "Tensor y"),
    card.Operator(
        ascend.npu_clipped_swiglu,
        "Tensor y",
        differentiable=0,
        limits=_clipped_limits,
        padding=_clipped_padding,
    ),
]
