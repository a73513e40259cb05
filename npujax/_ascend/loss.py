"""`cross_entropy` as Ascend has it."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.loss import api


@ascend_operator
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: Number = 0.0,
    lse_square_scale_for_zloss: float = 0.0,
    return_zloss: bool = False,
) -> tuple[jax.Array, ...]:
    """Cross-entropy, and the log-probabilities.

    In JAX: `npujax.cross_entropy`. The other arguments are those of `npujax.cross_entropy`.

    Args:
        input: `[N, C]` logits.
        target: `[N]` labels.
        reduction: Its default is "mean".

    Returns:
        `(loss, log_prob, zloss, lse_for_zloss)`, all in `input`'s dtype. A reduced loss has shape
        `[1]`, and the last two are empty.

    Raises:
        IndexError: A concrete label is out of range.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: The z-loss: `lse_square_scale_for_zloss` and `return_zloss`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{npu_cross_entropy_loss(jnp.zeros((1, 2)), [0])[0][0]:.4f}")
        0.6931
    """
    if checks.static_number("lse_square_scale_for_zloss", lse_square_scale_for_zloss) != 0:
        raise NotImplementedError("a nonzero lse_square_scale_for_zloss is not implemented")
    if checks.flag("return_zloss", return_zloss):
        raise NotImplementedError("return_zloss=True is not implemented")
    logits, labels, weight = read(input, target, weight)
    checks.floats(input=logits)
    checks.rank("input", logits, "N", "C")
    options = ignore_index, label_smoothing, reduction
    return _results(*api.checked(("input", "target"), logits, labels, weight, *options))


@partial(jax.jit, static_argnums=5)
def _results(logits: jax.Array, *arguments: Any) -> tuple[jax.Array, ...]:
    loss = jnp.atleast_1d(api.jitted_cross_entropy(logits, *arguments))
    log_prob = jax.nn.log_softmax(logits.astype(checks.compute_dtype(logits)))
    empty = jnp.zeros(0, logits.dtype)
    return loss.astype(logits.dtype), log_prob.astype(logits.dtype), empty, empty


def _limits(input: Any, target: Any, weight: Any, ignore_index: int) -> None:
    """`input` is float16, bfloat16 or float32, and has at most 200000 rows. `target` is int64 and
    in `[0, C)`, or `ignore_index`. `weight` is float32. The manual forbids a label of -100, and a
    gradient with smoothing, `weight` or `ignore_index`. Neither is enforced.
    """
    card.floats(input=input)
    card.ranks(2, input=input)
    card.dtypes("int64", target=target)
    card.dtypes("float32", weight=weight)
    rows, classes = input.shape
    card.require(rows <= 200_000, "N must be at most 200000", rows)
    labels = target[target != ignore_index]
    outside = labels[(labels < 0) | (labels >= classes)].tolist()
    rule = f"target must be in [0, {classes}), or ignore_index"
    card.require(not outside, rule, outside and outside[0])


def _padding(input: Any, reduction: str, ignore_index: int) -> Padding:
    return by_token(
        input.shape[:-1],
        arguments=["input", "target"],
        results=["loss", "log_prob"] if reduction == "none" else ["log_prob"],
        fills={"target": ignore_index},
    )


OPERATORS = [
    Operator(
        npu_cross_entropy_loss,
        Schema(["loss", "log_prob", "zloss", "lse_for_zloss"]),
        CardRules(_limits),
        Execution(_padding),
        FIRST_RESULT_ONLY,
    )
]
