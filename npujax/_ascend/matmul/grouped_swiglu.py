"""An expert's first half in int8: a grouped product, SwiGLU, and a new scale for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.ascend_checks import (
    group_sizes,
    out_of_scope,
    require_dtype,
    require_mode,
)
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.matmul.epilogue import Epilogue
from npujax._ascend.matmul.grouped_quantized import scaled_product
from npujax._ascend.quantization.operators import sharing_a_scale
from npujax._core import checks
from npujax._ops.activation.api import swiglu


@ascend_operator
def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: None = None,
    offset: None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The int8 `npu_grouped_matmul`, SwiGLU with SiLU on the **left**, and `npu_dynamic_quant`.

    In JAX: `npujax.quantized_matmul`, `npujax.swiglu` and `npujax.quantize`.

    Args:
        x: int8 `[M, K]`.
        weight: int8 `[G, K, 2 * H]`. With five axes it is tiles, `[G, 2 * H / 32, K / 16, 16, 32]`,
            and has `[k, n]` at `[n // 32, k // 16, k % 16, n % 32]`.
        group_list: The groups' **cumulative** ends. Rows after the last give zeros.
        weight_scale: `[G, 2 * H]`.
        x_scale: `[M]`.

    Returns:
        `(q, scale, offset)`: int8 `[M, H]`, float32 `[M]`, and a zero with no axes.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Types other than int8, `bias`, `offset`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.ones((1, 1), jnp.int8), jnp.array([[[1, 2, 3, 4]]], jnp.int8)
        >>> print(npu_grouped_matmul_swiglu_quant(x, weight, [1], jnp.ones((1, 4)), jnp.ones(1))[0])
        [[ 40 127]]
    """
    out_of_scope(bias=bias, offset=offset)
    q, scale = _checked_and_run(x, weight, weight_scale, x_scale, group_list, 0)
    return q, scale, jnp.zeros((), jnp.float32)


@ascend_operator
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: None = None,
    weight_assist_matrix: None = None,
    bias: None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Any = None,
    x_dtype: None = None,
    weight_dtype: None = None,
    weight_scale_dtype: None = None,
    x_scale_dtype: None = None,
) -> tuple[jax.Array, jax.Array]:
    """`npu_grouped_matmul_swiglu_quant`, with `group_list` **last**.

    In JAX: `npujax.quantized_matmul`, `npujax.swiglu` and `npujax.quantize`. The other arguments
    are those of `npujax.compat.npu_grouped_matmul_swiglu_quant`.

    Args:
        weight: A list of one array.
        weight_scale: A list of one array.
        dequant_dtype: It has no effect.
        quant_dtype: int8, which is 1.
        group_list_type: 1 if `group_list` holds counts.
        tuning_config: It has no effect.

    Returns:
        `(q, scale)`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Types other than int8, longer lists, a nonzero `dequant_mode` or
            `quant_mode`, `smooth_scale`, `weight_assist_matrix`, `bias`, `x_dtype`, `weight_dtype`,
            `weight_scale_dtype`, `x_scale_dtype`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.ones((1, 1), jnp.int8), jnp.array([[[1, 2, 3, 4]]], jnp.int8)
        >>> scales = [jnp.ones((1, 4))], jnp.ones(1)
        >>> print(npu_grouped_matmul_swiglu_quant_v2(x, [weight], *scales, [1])[0])
        [[ 40 127]]
    """
    out_of_scope(
        smooth_scale=smooth_scale,
        weight_assist_matrix=weight_assist_matrix,
        bias=bias,
        x_dtype=x_dtype,
        weight_dtype=weight_dtype,
        weight_scale_dtype=weight_scale_dtype,
        x_scale_dtype=x_scale_dtype,
    )
    for name, mode in {"dequant_mode": dequant_mode, "quant_mode": quant_mode}.items():
        require_mode(name, 0 if mode is None else mode, 0)
    dtype_numbers.require_int8("quant_dtype", quant_dtype)
    matrices, scales = _only("weight", weight), _only("weight_scale", weight_scale)
    return _checked_and_run(x, matrices, scales, x_scale, group_list, group_list_type)


def _only(name: str, arrays: Any) -> Any:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise TypeError(f"{name} must be a list of one array, got {type(arrays).__name__}")
    if len(arrays) > 1:
        raise NotImplementedError(f"several arrays in {name} is not implemented")
    return arrays[0]


def _sizes(x: Any, group_list: Any, group_list_type: Any) -> Any:
    list_type = 0 if group_list_type is None else group_list_type
    are_ends = checks.whole("group_list_type", list_type, 0, 1) == 0
    return group_sizes("group_list", group_list, are_ends, len(x), "x")


def _checked_and_run(
    x: Any, weight: Any, weight_scale: Any, x_scale: Any, group_list: Any, group_list_type: Any
) -> tuple[jax.Array, jax.Array]:
    x, weight, weight_scale, x_scale, group_list = read(
        x, weight, weight_scale, x_scale, group_list
    )
    for name, operand in {"x": x, "weight": weight}.items():
        checks.arrays(**{name: operand})
        if operand.dtype == np.int32 or operand.dtype.name.startswith("float8"):
            raise NotImplementedError(f"{name} of {operand.dtype} is not implemented, only int8")
        require_dtype(name, operand, "int8")
    checks.rank("x", x, "M", "K")
    matrices = jax.eval_shape(_untiled, weight) if weight.ndim == 5 else weight
    checks.rank("weight", matrices, "G", "K", "2 * H")
    groups, _, columns = matrices.shape
    checks.shape("weight", matrices, (groups, x.shape[1], columns // 2 * 2), "[G, K, 2 * H]", x=x)
    sizes = _sizes(x, group_list, group_list_type)
    checks.shape("group_list", sizes, (groups,), "one entry for each matrix of weight")
    checks.floats(weight_scale=weight_scale, x_scale=x_scale)
    checks.shape("weight_scale", weight_scale, (groups, columns), "[G, 2 * H]")
    checks.shape("x_scale", x_scale, x.shape[:1], "[M]")
    return _run(x, weight, Epilogue(weight_scale, x_scale), sizes)


def _untiled(tiles: jax.Array) -> jax.Array:
    groups, across, down, rows, columns = tiles.shape
    return tiles.transpose(0, 2, 3, 1, 4).reshape(groups, down * rows, across * columns)


@jax.jit
def _run(x: jax.Array, weight: jax.Array, scales: Epilogue, sizes: jax.Array) -> Any:
    weight = _untiled(weight) if weight.ndim == 5 else weight
    product = scaled_product(x, weight, scales, sizes, 0, True, np.dtype(np.float32))
    return sharing_a_scale(swiglu(product), np.dtype(np.int8), [1])


def _limits(x_scale: Any, group_list: Any) -> None:
    """`x_scale` is float32, and `group_list` is int64. That `weight` be in format 29 is not
    enforced.
    """
    card.dtypes("float32", x_scale=x_scale)
    card.dtypes("int64", group_list=group_list)


def _padding(x: Any) -> Padding:
    return by_token(x.shape[:1], arguments=["x", "x_scale"], results=["q", "scale"])


def _check_groups(x: Any, group_list: Any, group_list_type: int | None) -> None:
    _sizes(x, group_list, group_list_type)


_V2_TYPES = {"weight_assist_matrix": "Tensor[]?", "tuning_config": "int[]?"}
_V2_TYPES |= {f"{name}_dtype": "int?" for name in ("x", "weight", "weight_scale", "x_scale")}
OPERATORS = [
    Operator(
        npu_grouped_matmul_swiglu_quant,
        Schema(["q", "scale", "offset"]),
        CardRules(_limits),
        Execution(_padding, check=adapted(_check_groups, group_list_type=None)),
        NO_BACKWARD,
    ),
    Operator(
        npu_grouped_matmul_swiglu_quant_v2,
        Schema(["q", "scale"], types=_V2_TYPES),
        CardRules(_limits),
        Execution(_padding, check=_check_groups),
        NO_BACKWARD,
    ),
]
