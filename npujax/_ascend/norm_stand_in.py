"""RMSNorm for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

import jax

from npujax._ascend import norm as ascend
from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding, by_token


def _gradients(grad: Any, self: Any, gamma: Any, rstd: Any, **_: Any) -> dict[str, jax.Array]:
    dx, dgamma = ascend.npu_rms_norm_backward(grad, self, gamma, rstd)
    return {"self": dx, "gamma": dgamma}


def _limits(self: Any, gamma: Any, rstd: Any = None, **_: Any) -> None:
    """The input is float16, bfloat16 or float32. `gamma` has that dtype or float32, and `rstd`
    is float32.
    """
    card.floats(self=self)
    card.dtypes(*dict.fromkeys([card.dtype_name(self), "float32"]), gamma=gamma)
    card.dtypes("float32", rstd=rstd)


def _add_limits(x1: Any, x2: Any, gamma: Any, **_: Any) -> None:
    """The three tensors are not empty, and are all float16, all bfloat16 or all float32."""
    card.floats(x1=x1)
    card.dtypes(card.dtype_name(x1), x2=x2, gamma=gamma)
    card.not_empty(x1, "x1")


def _token_padding(x: Any, gamma: Any) -> Padding:
    return by_token(
        x.shape[: -gamma.ndim],
        arguments=["self", "x1", "x2", "dy", "rstd"],
        results=["y", "rstd", "total", "dx"],
        # A row of zeros would have an infinite `rstd` where `epsilon` is 0.
        fills={"self": 1, "x1": 1},
    )


def _padding(self: Any, gamma: Any, **_: Any) -> Padding:
    return _token_padding(self, gamma)


def _add_padding(x1: Any, gamma: Any, **_: Any) -> Padding:
    return _token_padding(x1, gamma)


OPERATORS = [
    card.Operator(
        ascend.npu_rms_norm,
        "Tensor y, Tensor rstd",
        differentiable=1,
        saved_results=("rstd",),
        limits=_limits,
        gradients=_gradients,
        padding=_padding,
    ),
    card.Operator(
        ascend.npu_rms_norm_backward,
        "Tensor dx, Tensor dgamma",
        differentiable=1,
        limits=_limits,
        padding=_padding,
    ),
    card.Operator(
        ascend.npu_add_rms_norm,
        "Tensor y, Tensor rstd, Tensor total",
        differentiable=0,
        limits=_add_limits,
        padding=_add_padding,
    ),
]
