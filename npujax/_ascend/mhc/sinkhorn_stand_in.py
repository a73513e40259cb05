"""`npu_mhc_sinkhorn` for the stand-in: the card's limits, and how a call is padded."""

from collections.abc import Iterator
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Flat, Layout, Padding, Varying
from npujax._ascend.mhc import sinkhorn as ascend


def _limits(x: Any, num_iters: int, **_: Any) -> None:
    """`x` is float32, has three or four axes and is not empty. `n` is 4, 6 or 8, and there are 1
    to 100 iterations.
    """
    card.ranks(3, 4, x=x)
    card.dtypes("float32", x=x)
    card.not_empty(x)
    card.stream_count(x.shape[-1])
    card.require(1 <= num_iters <= 100, "num_iters must be from 1 to 100", num_iters)


def _backward_warnings(out_flag: int, **_: Any) -> Iterator[str]:
    if not out_flag:
        yield "a card has no backward pass through npu_mhc_sinkhorn with out_flag=0; pass 1"


def _padding(x: Any, num_iters: int, **_: Any) -> Padding | None:
    if x.ndim < 3:
        return None
    tokens, steps = Varying(x.shape[:-2]), 2 * num_iters
    matrices, divisors = Flat(steps, tokens, 8 * x.shape[-1]), Flat(steps, tokens, 8)
    results: dict[str, Layout] = {"y": (tokens,), "norm_out": (matrices,), "sum_out": (divisors,)}
    return Padding({"x": (tokens,)}, results)


OPERATORS = [
    card.Operator(
        ascend.npu_mhc_sinkhorn,
        "Tensor y, Tensor? norm_out, Tensor? sum_out",
        differentiable=1,
        limits=_limits,
        padding=_padding,
        backward_warnings=_backward_warnings,
    )
]
