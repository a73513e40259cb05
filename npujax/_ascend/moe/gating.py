"""The gates of a mixture of experts as Ascend has them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import out_of_scope
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.moe.gating import Rule, check_gate, jitted_gate, moe_gate


@ascend_operator
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: None = None,
    tid2eid: None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: Number = 1.0,
    eps: Number = 1e-20,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Chooses `k` experts for each token, and weighs them.

    In JAX: `npujax.moe_gate`. The other arguments are those of `npujax.moe_gate`.

    Args:
        x: The logits, `[T, E]`.
        k_group: How many groups a token may choose from.
        group_count: The number of groups.
        group_select_mode: 0 ranks a group by its best expert, and 1 by its best two.
        renorm: 1 normalizes the softmax's weights too. vllm-ascend's own kernel has that, though
            Ascend's manual allows only 0.
        norm_type: 0 is the softmax, which is **not** normalized. 1 is the sigmoid, which is.
        out_flag: Whether `p` is wanted. Without it `p` is zeros.
        routed_scaling_factor: The weights' factor.

    Returns:
        `(weights, ids, p)`. `p` is every expert's score without the bias, as float32 `[T, E]`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `input_ids`, `tid2eid`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_moe_gating_top_k(jnp.zeros((1, 3)), 2, norm_type=1)[:2])
        [[0.5 0.5]] [[0 1]]
    """
    out_of_scope(input_ids=input_ids, tid2eid=tid2eid)
    renormalizes = checks.whole("renorm", renorm, 0, 1) == 1
    is_sigmoid = checks.whole("norm_type", norm_type, 0, 1) == 1
    rule = Rule(
        checks.count("k", k),
        "sigmoid" if is_sigmoid else "softmax",
        checks.count("group_count", group_count),
        checks.count("k_group", k_group),
        ("max", "top2")[checks.whole("group_select_mode", group_select_mode, 0, 1)],
        normalize=is_sigmoid or renormalizes,
    )
    x, bias = read(x, bias)
    check_gate("x", x, bias, rule, "group_count", "k_group")
    scale = checks.number("routed_scaling_factor", routed_scaling_factor)
    numbers = checks.pack([scale, checks.number("eps", eps)], checks.compute_dtype(x, bias))
    wants_p = checks.flag("out_flag", out_flag)
    weights, ids, p = jitted_gate(x, bias, numbers, rule)
    return weights, ids, p if wants_p else jnp.zeros_like(p)


@ascend_operator
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `k` largest of each token's softmax.

    In JAX: `npujax.moe_gate`.

    Args:
        x: The logits, `[T, E]` or `[B, S, E]`.
        finished: A boolean for each token. Where it is true the ids are `E`, and the weights stay.
        k: The number of experts for each token.

    Returns:
        `(weights, ids, row_idx)`, each with a last axis of `k`. `row_idx[t, c]` is `c * T + t`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_moe_gating_top_k_softmax(jnp.zeros((1, 2)), None, 2))
        [[0.5 0.5]] [[0 1]] [[0 1]]
    """
    x, finished = read(x, finished)
    checks.floats(x=x)
    checks.rank("x", x, *(("B", "S", "E") if x.ndim == 3 else ("T", "E")))
    if finished is not None:
        checks.booleans("finished", finished)
        checks.shape("finished", finished, x.shape[:-1], "one for each token", x=x)
    k = checks.count("k", k)
    if k > x.shape[-1]:
        raise ValueError(f"k must be at most the {x.shape[-1]} experts of x, got {k}")
    return _softmax_gate(x, finished, k)


@partial(jax.jit, static_argnums=2)
def _softmax_gate(x: jax.Array, finished: jax.Array | None, k: int) -> Any:
    *lead, experts = x.shape
    tokens = math.prod(lead)
    weights, ids = moe_gate(x.reshape(tokens, experts), k)
    if finished is not None:
        ids = jnp.where(finished.reshape(tokens, 1), experts, ids)
    row_idx = jnp.arange(tokens * k, dtype=jnp.int32).reshape(k, tokens).T
    return tuple(result.reshape(*lead, k) for result in (weights, ids, row_idx))


def _limits(x: Any, bias: Any) -> None:
    """`x` is float16, bfloat16 or float32, and `bias` has that dtype. `E` is at most 2048. The
    manual's limit of `renorm` to 0 is not enforced.
    """
    card.floats(x=x)
    card.dtypes(card.dtype_name(x), bias=bias)
    card.ranks(2, x=x)
    card.require(x.shape[1] <= 2048, "E must be at most 2048", x.shape[1])


def _softmax_limits(x: Any) -> None:
    """`x` is float16, bfloat16 or float32."""
    card.floats(x=x)


def _backward_warnings(out_flag: bool) -> Iterator[str]:
    if not out_flag:
        yield "on a card the gradient of npu_moe_gating_top_k seems to need out_flag=True"


def _padding(x: Any) -> Padding:
    return by_token(x.shape[:1], arguments=["x"], results=["weights", "ids", "p"])


OPERATORS = [
    Operator(
        npu_moe_gating_top_k,
        Schema(["weights", "ids", "p"]),
        CardRules(_limits, backward_warnings=_backward_warnings),
        Execution(_padding),
        FIRST_RESULT_ONLY,
    ),
    Operator(
        npu_moe_gating_top_k_softmax,
        Schema(["weights", "ids", "row_idx"]),
        CardRules(_softmax_limits),
        autograd=NO_BACKWARD,
    ),
]
