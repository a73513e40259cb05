"""`mhc_sinkhorn` as Ascend has it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import optional_flag
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Flat, Layout, Padding, Varying
from npujax._core.checks import Number
from npujax._ops.mhc.sinkhorn import mhc_sinkhorn, mhc_sinkhorn_steps


@ascend_operator
def npu_mhc_sinkhorn(
    x: Tensor, *, eps: Number = 1e-6, num_iters: int = 20, out_flag: int = 0
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Sinkhorn's iteration.

    In JAX: `npujax.mhc_sinkhorn`. The other arguments are those of `npujax.mhc_sinkhorn`.

    Args:
        out_flag: 1 gives the last two results, which are otherwise None. It needs `n` of at most 8.

    Returns:
        `(y, norm_out, sum_out)`. The last two have Ascend's sizes, but not its layout: each step's
        matrices `[num_iters, 2, ..., n, 8]` and divisors `[num_iters, 2, ..., 8]`, padded with
        zeros and flattened.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_mhc_sinkhorn(jnp.zeros((2, 2)), eps=0)[0].ravel())
        [0.5 0.5 0.5 0.5]
    """
    (x,) = read(x)
    y = mhc_sinkhorn(x, eps=eps, num_iters=num_iters)
    if not optional_flag("out_flag", out_flag):
        return y, None, None
    if x.shape[-1] > 8:
        raise ValueError(f"x must have n of at most 8 with out_flag=1, got shape {x.shape}")
    matrices, divisors = mhc_sinkhorn_steps(x, eps, num_iters)
    return y, _as_buffer(matrices), _as_buffer(divisors)


def _as_buffer(steps: jax.Array) -> jax.Array:
    padding = [(0, 0)] * (steps.ndim - 1) + [(0, 8 - steps.shape[-1])]
    return jnp.pad(steps, padding).ravel()


def _limits(x: Any, num_iters: int) -> None:
    """`x` is float32, has three or four axes and is not empty. `n` is 4, 6 or 8, and there are 1
    to 100 iterations.
    """
    card.ranks(3, 4, x=x)
    card.dtypes("float32", x=x)
    card.not_empty(x)
    card.stream_count(x.shape[-1])
    card.require(1 <= num_iters <= 100, "num_iters must be from 1 to 100", num_iters)


def _backward_warnings(out_flag: int) -> Iterator[str]:
    if not out_flag:
        yield "a card has no backward pass through npu_mhc_sinkhorn with out_flag=0; pass 1"


def _padding(x: Any, num_iters: int) -> Padding | None:
    if x.ndim < 3:
        return None
    tokens, steps = Varying(x.shape[:-2]), 2 * num_iters
    matrices, divisors = Flat(steps, tokens, 8 * x.shape[-1]), Flat(steps, tokens, 8)
    results: dict[str, Layout] = {"y": (tokens,), "norm_out": (matrices,), "sum_out": (divisors,)}
    return Padding({"x": (tokens,)}, results)


_BUFFERS = "norm_out", "sum_out"
OPERATORS = [
    Operator(
        npu_mhc_sinkhorn,
        Schema(["y", *_BUFFERS], result_types=dict.fromkeys(_BUFFERS, "Tensor?")),
        CardRules(_limits, backward_warnings=_backward_warnings),
        Execution(_padding),
        FIRST_RESULT_ONLY,
    )
]
