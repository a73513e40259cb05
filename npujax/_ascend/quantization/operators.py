"""Ascend's quantizers. A dtype is JAX's, or PyTorch's or Ascend's number for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
from npujax._ascend.quantization import mx, nibbles
from npujax._core import checks
from npujax._core.segments import segments
from npujax._core.spoiling import spoiled
from npujax._ops.quantization import api, formula

FLOAT8 = "float8_e4m3fn", "float8_e5m2"


@ascend_operator
def npu_quantize(
    self: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int,
    axis: int = 1,
    div_mode: bool = True,
) -> jax.Array:
    """`self / scales + zero_points`, rounded to nearest with ties to even, and clamped.

    In JAX: `npujax.quantize`.

    Args:
        self: An array of floats.
        scales: One number, or one for each index of `axis`.
        zero_points: The same, or None.
        dtype: int8, uint8, int32 or a float8. PyTorch's `qint8`, `quint8` and `qint32` mean the
            first three. Without `div_mode`, int32 and "quint4x2" mean **4 bits**, packed as by
            `npu_convert_weight_to_int4pack`.
        axis: Without `div_mode`, every one from -1 up means the **last**, and -2 is the only other.
        div_mode: Without it, `scales` **multiplies**.

    Returns:
        An array in the shape of `self`, unless it is packed.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: 4 bits with `div_mode`, 4-bit floats and `hifloat8`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_quantize(jnp.array([1.0, 3, 5, 600]), jnp.array([2.0]), None, jnp.int8, 0))
        [  0   2   2 127]
    """
    divides = checks.flag("div_mode", div_mode)
    spelled = "int32" if dtype_numbers.is_four_bits(dtype) and not divides else dtype
    target = dtype_numbers.checked("dtype", spelled, "int8", "uint8", "int32", *FLOAT8)
    x, scales, zero_points = read(self, scales, zero_points)
    checks.floats(self=x, scales=scales)
    checks.rank("self", x, "...", "D")
    axis = checks.whole("axis", axis)
    if not divides:
        axis = min(checks.whole("axis", axis, -2), -1)
    scales = _along_axis("scales", scales, x, axis)
    if zero_points is not None:
        checks.arrays(zero_points=zero_points)
        zero_points = _along_axis("zero_points", zero_points, x, axis)
    if target != np.int32 or divides:
        return affine(x, scales, zero_points, target, divides)
    nibbles.require_whole_words("self", x)
    return nibbles.clamped_and_packed(affine(x, scales, zero_points, target, divides))


def _along_axis(name: str, values: Any, x: Any, axis: int) -> Any:
    """With the rank of `x`."""
    if values.size == 1:
        return values.reshape([1] * x.ndim)
    axis = checks.whole("axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    if values.size != x.shape[axis] or values.size not in values.shape:
        raise ValueError(
            f"{name} must hold one number, or the {x.shape[axis]} of that axis of self, got shape"
            f" {values.shape}"
        )
    return values.reshape([values.size if a == axis else 1 for a in range(x.ndim)])


@partial(jax.jit, static_argnums=(3, 4))
def affine(x: Any, scales: Any, zero_points: Any, dtype: np.dtype, divides: bool) -> jax.Array:
    wide, scales = x.astype(jnp.float32), scales.astype(jnp.float32)
    scaled = formula.divide(wide, scales) if divides else wide * scales
    if zero_points is not None:
        # Without the barrier XLA may fuse the product with the sum, and skip its rounding.
        scaled = lax.optimization_barrier(scaled) + zero_points.astype(jnp.float32)
    return formula.saturated(scaled, dtype)


@ascend_operator
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """Quantizes with a scale for each row, for each column, or for all.

    In JAX: `npujax.quantize`.

    Args:
        input: `[..., M, D]`.
        smooth_scales: `[D]`, or `[G, D]` with `group_index`. It multiplies `input` first, and the
            scale does not undo that. Under "perchannel" it is **`[M]`**: one for each row.
        group_index: The **cumulative** ends of `G` groups of the flattened rows.
        dst_type: int8 or a float8. None means int8. With "quint4x2" the largest value becomes 7,
            and `q` is packed as by `npu_convert_weight_to_int4pack`.
        quant_mode: "pertoken", "perchannel" or "pertensor".

    Returns:
        `(q, scale)`. `scale` is float32: `[..., M]`, `[..., D]` or `[1]` in those three modes.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Other 4-bit types, `hifloat8`, a nonzero `dst_type_max`, and
            `group_index` under "perchannel".

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_dynamic_quant(jnp.array([[254.0, 5.0, -127.0]])))
        [[127   2 -64]] [2.]
    """
    _require_zero(dst_type_max=dst_type_max)
    dtype = dynamic_dtype("dst_type", dst_type, *FLOAT8)
    mode = checks.choice("quant_mode", quant_mode, "pertoken", "perchannel", "pertensor")
    x, smoothing, ends = read(input, smooth_scales, group_index)
    checks.floats(input=x)
    checks.rank("input", x, "...", "M", "D")
    if dtype == np.int32:
        nibbles.require_whole_words("input", x)
    if ends is not None and smoothing is None:
        raise ValueError("group_index needs smooth_scales")
    sizes = None if ends is None else _group_sizes(ends, math.prod(x.shape[:-1]), "input")
    if smoothing is not None:
        checks.floats(smooth_scales=smoothing)
        expected = x.shape[-1:] if sizes is None else (len(sizes), x.shape[-1])
        why = "[D], or [G, D] with group_index"
        if mode == "perchannel":
            out_of_scope(**{"group_index with quant_mode='perchannel'": ends})
            expected, why = x.shape[-2:-1], "[M] under 'perchannel'"
        checks.shape("smooth_scales", smoothing, expected, why, input=x)
    return _dynamic(x, smoothing, sizes, dtype, mode)


def dynamic_dtype(name: str, value: Any, *others: str) -> np.dtype:
    """int8, which None means, or one of the `others`. For 4 bits it is int32."""
    if dtype_numbers.is_four_bits(value):
        return np.dtype(np.int32)
    return dtype_numbers.checked(name, "int8" if value is None else value, "int8", *others)


def sharing_a_scale(x: Any, dtype: np.dtype, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """`(q, scale)`, where `scale` lacks those axes. `dtype` is one of `dynamic_dtype`'s."""
    block = tuple(None if axis in axes else 1 for axis in range(x.ndim))
    q, scale = (
        nibbles.quantize(x, block) if dtype == np.int32 else api.quantize(x, dtype, block=block)
    )
    return q, scale.squeeze(tuple(axes))


def _require_zero(**numbers: Any) -> None:
    for name, value in numbers.items():
        if checks.static_number(name, value) != 0:
            raise NotImplementedError(f"a nonzero {name} is not implemented, got {value}")


def _group_sizes(ends: Any, rows: int, of: str) -> Any:
    return group_sizes("group_index", ends, True, rows, of)


@partial(jax.jit, static_argnums=(3, 4))
def _dynamic(x: Any, smoothing: Any, sizes: Any, dtype: np.dtype, mode: str) -> tuple[Any, Any]:
    is_bad = None
    if sizes is not None:
        rows = math.prod(x.shape[:-1])
        groups = segments(sizes, rows)
        group = groups.of(jnp.arange(rows, dtype=jnp.int32))
        is_bad = groups.bad_rows(rows).reshape(x.shape[:-1])
        smoothing = smoothing.at[group].get(mode="fill", fill_value=0).reshape(x.shape)
        smoothing = spoiled(smoothing, is_bad)
    elif smoothing is not None and mode == "perchannel":
        smoothing = smoothing[:, None]
    if smoothing is not None:
        x = x.astype(jnp.float32) * jnp.broadcast_to(smoothing, x.shape).astype(jnp.float32)
    if mode == "pertensor":
        q, scale = sharing_a_scale(x, dtype, range(x.ndim))
        return spoiled(q, is_bad), scale.reshape(1)
    q, scale = sharing_a_scale(x, dtype, [x.ndim - (1 if mode == "pertoken" else 2)])
    return spoiled(q, is_bad), scale


@ascend_operator
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """Quantizes with a scale for each tile of the last two axes.

    In JAX: `npujax.quantize`.

    Args:
        x: `[M, D]` or `[B, M, D]`.
        dst_type: int8, which is 1, or a float8.
        row_block_size: A tile's rows.
        col_block_size: Its columns.

    Returns:
        `(q, scale)`, where `x` is about `q * scale`. `scale` has a float32 for each tile.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `hifloat8`, another `round_mode`, and a nonzero `min_scale` or
            `dst_type_max`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_dynamic_block_quant(jnp.array([[254.0, 5.0, -127.0]]), col_block_size=2))
        [[ 127    2 -127]] [[2. 1.]]
    """
    _require_zero(min_scale=min_scale, dst_type_max=dst_type_max)
    _require_rint(round_mode)
    dtype = dtype_numbers.checked("dst_type", dst_type, "int8", *FLOAT8)
    (x,) = read(x)
    checks.floats(x=x)
    checks.rank("x", x, *(("B", "M", "D") if x.ndim == 3 else ("M", "D")))
    rows = checks.count("row_block_size", row_block_size)
    columns = checks.count("col_block_size", col_block_size)
    return api.quantize(x, dtype, block=(1, rows, columns)[-x.ndim :])


def _require_rint(round_mode: Any) -> None:
    if checks.choice("round_mode", round_mode, "rint", "round", "floor", "hybrid") != "rint":
        raise NotImplementedError(f"round_mode={round_mode!r} is not implemented, only 'rint'")


def _mx_options(round_mode: Any, dst_type: Any, scale_alg: Any) -> tuple[np.dtype, str]:
    _require_rint(round_mode)
    rule = ("floor", "ceil")[require_mode("scale_alg", 0 if scale_alg is None else scale_alg, 0, 1)]
    return dtype_numbers.checked("dst_type", dst_type, *FLOAT8), rule


@ascend_operator
def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: int = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """Quantizes to float8, in blocks along one axis whose scales are powers of two.

    In JAX: `npujax.quantize`.

    Args:
        input: An array of floats.
        axis: The one along which the blocks run.
        dst_type: A float8. The **default** is a 4-bit type, which is not implemented.
        block_size: The values in a block.
        scale_alg: 0 is the rule "floor", which may clamp the largest values. 1 is "ceil".

    Returns:
        `(q, scale)`. `scale` is **uint8**: `127 + log2` of the scale, or 0 for a block of zeros.
        Block `c` is at `c // 2` on `axis`, and at `c % 2` on a **new last axis**.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: 4-bit types, another `round_mode`, `scale_alg=2`, and a nonzero
            `dst_type_max` or `max_low_bound`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*npu_dynamic_mx_quant(jnp.array([[500.0, 1.0, 0.3]]), dst_type=jnp.float8_e4m3fn))
        [[448 1 0.3125]] [[[127   0]]]
    """
    _require_zero(dst_type_max=dst_type_max, max_low_bound=max_low_bound)
    dtype, rule = _mx_options(round_mode, dst_type, scale_alg)
    (x,) = read(input)
    checks.floats(input=x)
    checks.rank("input", x, "...", "D")
    axis = checks.whole("axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    return mx.quantize(x, dtype, axis, checks.count("block_size", block_size), rule)


@ascend_operator
def npu_dynamic_mx_quant_with_dual_axis(
    input: Tensor,
    *,
    round_mode: str = "rint",
    dst_type: int = 296,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """`npu_dynamic_mx_quant` along the last axis, and then along the one before it.

    In JAX: `npujax.quantize`. The other arguments are those of
    `npujax.compat.npu_dynamic_mx_quant`.

    Returns:
        `(q1, scale1, q2, scale2)`. Nothing is transposed.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: 4-bit types, another `round_mode`, `scale_alg=2`, and a nonzero
            `dst_type_max`.

    Examples:
        >>> import jax.numpy as jnp
        >>> results = npu_dynamic_mx_quant_with_dual_axis(jnp.ones((3, 70)), dst_type=24)
        >>> print(results[1].shape, results[3].shape)
        (3, 2, 2) (1, 70, 2)
    """
    _require_zero(dst_type_max=dst_type_max)
    dtype, rule = _mx_options(round_mode, dst_type, scale_alg)
    (x,) = read(input)
    checks.floats(input=x)
    checks.rank("input", x, "...", "M", "D")
    q1, scale1 = mx.quantize(x, dtype, x.ndim - 1, mx.BLOCK, rule)
    q2, scale2 = mx.quantize(x, dtype, x.ndim - 2, mx.BLOCK, rule)
    return q1, scale1, q2, scale2


@ascend_operator
def npu_grouped_dynamic_mx_quant(
    x: Tensor,
    group_index: Tensor,
    *,
    round_mode: str = "rint",
    dst_type: int = 23,
    blocksize: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """`npu_dynamic_mx_quant` down the columns, with blocks that start again at each group of rows.

    In JAX: `npujax.quantize`. The other arguments are those of
    `npujax.compat.npu_dynamic_mx_quant`.

    Args:
        x: `[M, D]`.
        group_index: The **cumulative** ends of `G` groups. Rows after the last give zeros.
        dst_type: A float8. The default is `float8_e5m2`.
        blocksize: It must be 32.

    Returns:
        `(q, scale)`. `scale` is `[M // 64 + G, D, 2]`. Group `g`, which begins at row `r`, has its
        pairs from `r // 64 + g` on.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Another `round_mode`, `scale_alg=2`, and a nonzero `dst_type_max`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_grouped_dynamic_mx_quant(jnp.ones((130, 1)), [40, 130])[1].ravel())
        [112 112 112 112 112   0   0   0]
    """
    _require_zero(dst_type_max=dst_type_max)
    dtype, rule = _mx_options(round_mode, dst_type, scale_alg)
    checks.whole("blocksize", blocksize, mx.BLOCK, mx.BLOCK)
    x, ends = read(x, group_index)
    checks.floats(x=x)
    checks.rank("x", x, "M", "D")
    return mx.quantize_groups(x, _group_sizes(ends, len(x), "x"), dtype, rule)


@ascend_operator
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> jax.Array:
    """Packs each eight values of the last axis into an int32, from its lowest bits up.

    The quantized products take the result, or its transpose. In JAX: `npujax.quantize_weight`.

    Args:
        weight: int32 `[K, N]` or `[G, K, N]`, from -8 to 7. Other values keep their low 4 bits.
        inner_k_tiles: It has no effect.

    Returns:
        int32, with a last axis of `N / 8`.

    Raises:
        ValueError: A shape is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: 4-bit floats, which is what a float32 `weight` means.

    Examples:
        >>> import jax.numpy as jnp
        >>> weight = jnp.array([[1, 2, 3, 4, 5, 6, -8, 7]])
        >>> print(hex(npu_convert_weight_to_int4pack(weight).item()))
        0x78654321
    """
    (weight,) = read(weight)
    checks.arrays(weight=weight)
    if weight.dtype == np.float32:
        raise NotImplementedError("a float32 weight, for 4-bit floats, is not implemented")
    require_dtype("weight", weight, "int32")
    checks.rank("weight", weight, *(("G", "K", "N") if weight.ndim == 3 else ("K", "N")))
    nibbles.require_whole_words("weight", weight)
    return nibbles.packed(weight)


def _packing_limits(weight: Any) -> None:
    """`weight` is contiguous. With three axes it warns before the 950."""
    card.require(weight.is_contiguous(), "weight must be contiguous", f"strides {weight.stride()}")


def _packing_needs_950(weight: Any) -> Iterator[str]:
    if weight.ndim == 3:
        yield "a weight of three axes"


def _static_limits(self: Any, scales: Any) -> None:
    """The input and the scales are float16, bfloat16 or float32."""
    card.floats(self=self, scales=scales)


def _dynamic_limits(input: Any, x: Any) -> None:
    """The input is float16 or bfloat16, with at least two axes."""
    card.halves(input=input, x=x)
    rank = (x if input is None else input).ndim
    card.require(rank >= 2, "the input must have at least two axes", rank)


def _grouped_limits(x: Any, group_index: Any) -> None:
    """`x` is float16 or bfloat16. `group_index` is int32, and ends with the number of rows."""
    card.halves(x=x)
    card.dtypes("int32", group_index=group_index)
    card.ranks(1, group_index=group_index)
    card.ranks(2, x=x)
    last = group_index.tolist()[-1:]
    card.require(last == [len(x)], f"group_index must end with the {len(x)} rows of x", last)


def _dynamic_padding(input: Any, group_index: Any, quant_mode: str) -> Padding | None:
    if quant_mode != "pertoken" or group_index is not None:
        return None
    return by_token(input.shape[:-1], arguments=["input"], results=["q", "scale"])


def _operator(
    function: Callable[..., Any],
    limits: Callable[..., None],
    results: Sequence[str] = ("q", "scale"),
    padding: Callable[..., Padding | None] | None = None,
) -> Operator:
    rules = CardRules(limits, needs_950=card.float8_needs_950)
    return Operator(function, Schema(results), rules, Execution(padding), NO_BACKWARD)


_input_limits, _x_limits = adapted(_dynamic_limits, x=None), adapted(_dynamic_limits, input=None)
OPERATORS = [
    _operator(npu_quantize, _static_limits, ["q"]),
    _operator(npu_dynamic_quant, _input_limits, padding=_dynamic_padding),
    _operator(npu_dynamic_block_quant, _x_limits),
    _operator(npu_dynamic_mx_quant, _input_limits),
    _operator(npu_dynamic_mx_quant_with_dual_axis, _input_limits, ["q1", "scale1", "q2", "scale2"]),
    _operator(npu_grouped_dynamic_mx_quant, _grouped_limits),
    Operator(
        npu_convert_weight_to_int4pack,
        Schema(["packed"]),
        CardRules(_packing_limits, needs_950=_packing_needs_950),
        autograd=NO_BACKWARD,
    ),
]
