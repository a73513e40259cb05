"""ATB's product that adds to a float32 sum, as a weight's gradient does over several batches."""

from __future__ import annotations

from typing import Any

import jax

from npujax._ascend.common import card, out
from npujax._ascend.common.description import NO_BACKWARD, CardRules, Execution, Operator, Schema
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._core import checks
from npujax._ops.matmul.quantized import quantized_matmul


@ascend_operator
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Written) -> Written:
    """`C += x.T @ weight`, **in place**, with the product never rounded to 16 bits.

    In JAX: `npujax.quantized_matmul`.

    Args:
        x: `[K, M]`.
        weight: `[K, N]`, in the dtype of `x`.
        C: `[M, N]`.

    Returns:
        `C`.

    Raises:
        ValueError: A shape is wrong, or `C` is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> print(_npu_matmul_add_fp32(np.array([[1.0, 2]]), np.array([[3.0]]), np.ones((2, 1))))
        [[4.]
         [7.]]
    """
    out.check_writable(C=C)
    x, weight, sums = read(x, weight, C)
    checks.floats(x=x, weight=weight, C=sums)
    checks.same_dtype("weight", weight, "x", x)
    checks.rank("x", x, "K", "M")
    checks.rank("weight", weight, "K", "N")
    checks.shape("weight", weight, (len(x), weight.shape[1]), "[K, N]", x=x)
    checks.shape("C", sums, (x.shape[1], weight.shape[1]), "[M, N]", x=x, weight=weight)
    return out.write({"C": C}, [_added(x, weight, sums)])[0]


@jax.jit
def _added(x: jax.Array, weight: jax.Array, sums: jax.Array) -> jax.Array:
    wide = checks.compute_dtype(x, sums)
    product = quantized_matmul(x.T, weight, None, None, dtype=wide)
    return (sums.astype(wide) + product).astype(sums.dtype)


def _limits(x: Any, weight: Any, C: Any) -> None:
    """`x` and `weight` are float16 or bfloat16, and `C` is float32."""
    card.halves(x=x, weight=weight)
    card.dtypes("float32", C=C)


def _padding(x: Any) -> Padding:
    return by_token(x.shape[:1], arguments=["x", "weight"], results=[])


_SCHEMA = Schema(namespace="atb", returns_written=False)
OPERATORS = [
    Operator(_npu_matmul_add_fp32, _SCHEMA, CardRules(_limits), Execution(_padding), NO_BACKWARD)
]
