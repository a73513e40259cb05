"""SwiGLU, quantized to int8, on rows that may be in groups. Rows past the groups give zeros."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.ascend_checks import group_sizes, out_of_scope, require_mode, required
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
from npujax._ascend.quantization.operators import affine, sharing_a_scale
from npujax._core import checks
from npujax._core.checks import Number
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled
from npujax._ops.activation.api import swiglu
from npujax._ops.activation.clipped import clipped_swiglu

_INT8 = np.dtype(np.int8)


class _Options(NamedTuple):
    activates_left: bool
    is_dynamic: bool
    divides: bool  # By a static scale. A dynamic one always multiplies.
    swiglu_mode: int = 0


class _Arrays(NamedTuple):
    """`x` is `[M, 2 * H]`. The next four have a row for each group. All but `x` may be None."""

    x: Any
    scale: Any
    offset: Any
    weight_scale: Any = None
    bias: Any = None
    activation_scale: Any = None  # `[M, 1]`


@ascend_operator
def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """SwiGLU, times `smooth_scales`, as int8.

    In JAX: `npujax.swiglu` and `npujax.quantize`.

    Args:
        x: `[M, 2 * H]`. There may be more leading axes.
        smooth_scales: `[G, H]` or `[G]`, for `G` groups of rows.
        offsets: The same. They are added next, if the quantization is static.
        group_index: `[G]` integers. None means one group.
        activate_left: Without it, which is the **default**, SiLU goes on the **right** half.
        quant_mode: 0 is static, and only rounds. 1 is dynamic, as `npu_dynamic_quant` is.
        group_list_type: 0 if `group_index` holds cumulative ends, and 1 if it holds counts.
        dst_type: None or int8.

    Returns:
        `(q, scale)`, as `[M, H]` and float32 `[M]`. A dynamic `scale` is the **reciprocal** of
        other operators', and a static one is zeros.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: A `dst_type` other than int8.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_swiglu_quant(jnp.array([[1.0, 2.0, 3.0, 4.0]]), quant_mode=1)[0])
        [[ 46 127]]
    """
    options = _options(activate_left, quant_mode, dst_type, divides=False)
    x, scale, offset, group_index = read(x, smooth_scales, offsets, group_index)
    checks.floats(x=x)
    rows = _as_rows(x)
    sizes = _sizes(x, group_index, group_list_type)
    by_group = partial(_by_group, sizes=sizes, width=rows.shape[1] // 2)
    arrays = _Arrays(rows, by_group("smooth_scales", scale), by_group("offsets", offset))
    q, scale = _with_axes_of(x, *_activated_and_quantized(arrays, sizes, None, options))
    return q, _reciprocal(scale)


@jax.jit
def _reciprocal(scale: jax.Array) -> jax.Array:
    return jnp.where(scale == 0, 0, 1 / scale)


@ascend_operator
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: int | None = None,
    round_mode: None = None,
    activate_dim: None = None,
    swiglu_mode: int = 0,
    clamp_limit: Number = 7.0,
    glu_alpha: Number = 1.702,
    glu_bias: Number = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """SwiGLU of a quantized product's sums, as int8.

    In JAX: `npujax.swiglu` or `npujax.clipped_swiglu`, and `npujax.quantize`. The other arguments
    are those of `npujax.compat.npu_swiglu_quant`.

    Args:
        x: `[M, 2 * H]`. As int32 it first becomes `(x + bias) * weight_scale * activation_scale`.
            Floats are taken as they are.
        weight_scale: `[G, 2 * H]`.
        activation_scale: `[M]` or `[M, 1]`.
        bias: `[2 * H]`. It cannot go with `group_index`.
        quant_scale: `[G, H]` or `[G]`. It multiplies if the quantization is dynamic, and otherwise
            **divides**.
        quant_offset: The same. It is added next, if the quantization is static.
        group_index: The groups' **plain** counts.
        swiglu_mode: 1 is `clipped_swiglu` on the even and the odd elements, and 2 on the halves.
            Both ignore `activate_left`.
        clamp_limit: That function's `limit`.
        glu_alpha: Its `alpha`.
        glu_bias: Its `bias`.

    Returns:
        `(q, scale)`, as `npu_dynamic_quant` gives them. A static `scale` is zeros.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: A `dst_type` other than int8, `round_mode`, `activate_dim`.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, halves = jnp.array([[2, 4, 6, 8]]), jnp.full((1, 4), 0.5)
        >>> print(npu_dequant_swiglu_quant(x, weight_scale=halves, quant_mode=1)[0])
        [[ 46 127]]
    """
    out_of_scope(round_mode=round_mode, activate_dim=activate_dim)
    options = _options(activate_left, quant_mode, dst_type, divides=True)
    options = options._replace(swiglu_mode=require_mode("swiglu_mode", swiglu_mode, 0, 1, 2))
    named = {"clamp_limit": clamp_limit, "glu_alpha": glu_alpha, "glu_bias": glu_bias}
    clipping = checks.pack(list(map(checks.number, named, named.values())), np.dtype(np.float32))
    x, scale, offset, group_index = read(x, quant_scale, quant_offset, group_index)
    checks.arrays(x=x)
    rows = _as_rows(x)
    sizes = _sizes(x, group_index, 1)
    by_group = partial(_by_group, sizes=sizes, width=rows.shape[1] // 2)
    arrays = _Arrays(rows, by_group("quant_scale", scale), by_group("quant_offset", offset))
    if x.dtype == np.int32:
        arrays = _with_dequantizers(arrays, sizes, *read(weight_scale, activation_scale, bias))
    else:
        checks.floats(x=x)
    return _with_axes_of(x, *_activated_and_quantized(arrays, sizes, clipping, options))


def _with_dequantizers(
    arrays: _Arrays, sizes: Any, weight_scale: Any, activation_scale: Any, bias: Any
) -> _Arrays:
    rows, width = arrays.x.shape
    required(weight_scale=weight_scale)
    if activation_scale is not None:
        checks.floats(activation_scale=activation_scale)
        if activation_scale.size != rows:
            raise ValueError(
                f"activation_scale must have a number for each of the {rows} rows of x, got shape"
                f" {activation_scale.shape}"
            )
        activation_scale = activation_scale.reshape(rows, 1)
    if bias is not None and sizes is not None:
        raise ValueError("bias must be None where there is a group_index")
    return arrays._replace(
        weight_scale=_by_group("weight_scale", weight_scale, sizes, width),
        bias=_by_group("bias", bias, None, width),
        activation_scale=activation_scale,
    )


def _options(activate_left: Any, quant_mode: Any, dst_type: Any, divides: bool) -> _Options:
    dtype_numbers.require_int8("dst_type", dst_type)
    is_dynamic = checks.whole("quant_mode", quant_mode, 0, 1) == 1
    return _Options(checks.flag("activate_left", activate_left), is_dynamic, divides)


def _as_rows(x: Any) -> Any:
    checks.rank("x", x, "...", "M", "2 * H")
    if x.shape[-1] % 2 != 0:
        raise ValueError(f"x must have an even last axis, got {x.shape}")
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _with_axes_of(x: Any, q: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    return q.reshape(*x.shape[:-1], q.shape[1]), scale.reshape(x.shape[:-1])


def _sizes(x: Any, group_index: Any, group_list_type: Any) -> Any:
    are_ends = checks.whole("group_list_type", group_list_type, 0, 1) == 0
    if group_index is None:
        return None
    return group_sizes("group_index", group_index, are_ends, math.prod(x.shape[:-1]), "x")


def _by_group(name: str, values: Any, sizes: Any, width: int) -> Any:
    """As `[G, width]` or `[G, 1]`. A single group needs no axis of its own."""
    if values is None:
        return None
    checks.arrays(**{name: values})
    if (name, values.dtype) != ("bias", np.int32):
        checks.floats(**{name: values})
    groups = 1 if sizes is None else len(sizes)
    allowed = [(groups, width), (groups, 1), (groups,), *([(width,)] if groups == 1 else [])]
    if values.shape not in allowed:
        raise ValueError(f"{name} must have shape {allowed[0]} or {allowed[2]}, got {values.shape}")
    return values.reshape(groups, values.size // groups)


@partial(jax.jit, static_argnums=3)
def _activated_and_quantized(
    arrays: _Arrays, sizes: jax.Array | None, clipping: Any, options: _Options
) -> tuple[jax.Array, jax.Array]:
    rows = arrays.x.shape[0]
    if sizes is None:
        return _of_rows(arrays, clipping, options)
    groups = segments(sizes, rows)
    group = groups.of(jnp.arange(rows, dtype=jnp.int32))
    by_group = {name: getattr(arrays, name) for name in ("scale", "offset", "weight_scale")}
    by_row = jax.tree.map(lambda array: array.at[group].get(mode="clip"), by_group)
    q, scale = _of_rows(arrays._replace(**by_row), clipping, options)
    is_in_a_group, is_bad = group < len(sizes), groups.bad_rows(rows)
    q, scale = jnp.where(is_in_a_group[:, None], q, 0), jnp.where(is_in_a_group, scale, 0)
    return spoiled(q, is_bad), spoiled(scale, is_bad)


def _of_rows(arrays: _Arrays, clipping: Any, options: _Options) -> tuple[jax.Array, jax.Array]:
    """Each array has a row for each of those of `x`, or one for all."""
    x, bias = arrays.x, arrays.bias
    if bias is not None and bias.dtype == np.int32:  # Then the sum is exact.
        x, bias = x + bias, None
    x = x.astype(jnp.float32)
    x = x if bias is None else x + bias.astype(x.dtype)
    for factor in (arrays.weight_scale, arrays.activation_scale):
        x = x if factor is None else x * factor.astype(x.dtype)

    if options.swiglu_mode == 0:
        left, right = jnp.split(x, 2, -1)
        h = swiglu((left, right) if options.activates_left else (right, left))
    else:
        limit, alpha, glu_bias = clipping
        is_interleaved = options.swiglu_mode == 1
        h = clipped_swiglu(x, alpha=alpha, limit=limit, bias=glu_bias, interleaved=is_interleaved)

    scale = jnp.ones((1, 1), h.dtype) if arrays.scale is None else arrays.scale.astype(h.dtype)
    if options.is_dynamic:
        return sharing_a_scale(h * scale, _INT8, [1])
    return affine(h, scale, arrays.offset, _INT8, options.divides), jnp.zeros_like(h[:, :1].sum(1))


def _limits(x: Any, group_index: Any) -> None:
    """`x` is float16, bfloat16 or float32, and `group_index` is int32."""
    card.floats(x=x)
    card.dtypes("int32", group_index=group_index)


def _dequantizing_limits(x: Any, group_index: Any) -> None:
    """`x` is int32, float16 or bfloat16, and `group_index` is int64."""
    card.dtypes("int32", "float16", "bfloat16", x=x)
    card.dtypes("int64", group_index=group_index)


def _padding(x: Any) -> Padding | None:
    if x.ndim != 2:
        return None
    return by_token(x.shape[:1], arguments=["x", "activation_scale"], results=["q", "scale"])


def _check_groups(x: Any, group_index: Any, group_list_type: int | None) -> None:
    _sizes(x, group_index, 1 if group_list_type is None else group_list_type)


OPERATORS = [
    Operator(
        npu_swiglu_quant,
        Schema(["q", "scale"]),
        CardRules(_limits),
        Execution(_padding, check=_check_groups),
        NO_BACKWARD,
    ),
    Operator(
        npu_dequant_swiglu_quant,
        Schema(["q", "scale"], types={"round_mode": "int?", "activate_dim": "int?"}),
        CardRules(_dequantizing_limits),
        Execution(_padding, check=adapted(_check_groups, group_list_type=None)),
        NO_BACKWARD,
    ),
]
