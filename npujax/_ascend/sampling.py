"""`top_k_top_p` as Ascend has it."""

from __future__ import annotations

from typing import Any

import jax

from npujax._ascend.common import card
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying
from npujax._core import checks
from npujax._ops.sampling import api


@ascend_operator
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> jax.Array:
    """The logits, with `-inf` for each token that a sampler should not draw.

    In JAX: `npujax.top_k_top_p`.

    Args:
        logits: `[B, V]`.
        p: `[B]`. It comes **before** `k`.
        k: `[B]` integers.

    Returns:
        An array like `logits`.

    Raises:
        ValueError: A shape is wrong, or a concrete `k` or `p` is out of range.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_top_k_top_p(jnp.array([[1.0, 3.0, 2.0]]), None, jnp.array([2])))
        [[-inf   3.   2.]]
    """
    logits, p, k = read(logits, p, k)
    checks.floats(logits=logits)
    checks.rank("logits", logits, "B", "V")
    return api.top_k_top_p(logits, k=k, p=p)


def _limits(logits: Any, p: Any, k: Any) -> None:
    """`logits` is float16, bfloat16 or float32, `p` has that dtype, and `k` is int32."""
    card.floats(logits=logits)
    card.dtypes(card.dtype_name(logits), p=p)
    card.dtypes("int32", k=k)


def _padding(logits: Any) -> Padding:
    rows = (Varying(logits.shape[:1], least=1),)
    return Padding(dict.fromkeys(["logits", "p", "k"], rows), {"kept": rows}, {"k": 1})


OPERATORS = [
    Operator(
        npu_top_k_top_p, Schema(["kept"]), CardRules(_limits), Execution(_padding), NO_BACKWARD
    )
]
