"""Ascend's quantized products. A dtype is JAX's, or PyTorch's or Ascend's number for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.ascend_checks import out_of_scope, require_dtype, require_mode
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying
from npujax._ascend.matmul import epilogue, four_bits
from npujax._ascend.matmul.epilogue import Epilogue
from npujax._ascend.quantization import mx, nibbles
from npujax._ascend.quantization.operators import FLOAT8
from npujax._core import checks
from npujax._ops.matmul.quantized import product_shape, quantized_matmul
from npujax._ops.matmul.quantized_formula import EXACT_TERMS
from npujax._ops.quantization.blocks import scale_shape, spread


@ascend_operator
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: None = None,
) -> jax.Array:
    """`(x1 @ x2 + int32 bias) * scale * pertoken_scale[:, None] + float bias + offset`.

    With int8 in `x1` and 4 bits in `x2` it is `((x1 - 8) @ (x2 * scale) + offset) *
    pertoken_scale`, so the caller must put the **8** back through `offset`. Then `group_sizes` is
    `[0, 0, g]`, `scale` is int64 `[K / g, N]`, `offset` is `[N]` and `pertoken_scale` is `[M, 1]`.

    In JAX: `npujax.quantized_matmul`.

    Args:
        x1: `[..., M, K]`, of int8 or a float8. Beside an int32 `x2` it may be int32 too, which
            packs 4 bits along `K`.
        x2: `[..., K, N]`, of the same kind. The leading axes broadcast. As int32 it is from
            `npu_convert_weight_to_int4pack`, or is the transpose of such an array, and the result
            has 16 bits.
        scale: That of **`x2`**: `[1]` or `[N]`, as floats or from `npu_trans_quant_param`. A
            float32 one without `pertoken_scale` is first **cut to its top 19 bits**, unless the
            result is bfloat16 from int8.
        offset: `[1]` or `[N]`, only for an int8 result. It is rounded if `scale` is cut.
        pertoken_scale: That of `x1`: `[1]` or `[M]`.
        bias: `[N]`, or `[B, 1, N]` for a result with three axes. Its **dtype** decides when it is
            added.
        output_dtype: None means **int8**, rounded and clamped. An int32 result is not scaled.
        x1_dtype: None, or the dtype that `x1` has.
        x2_dtype: The same for `x2`.
        pertoken_scale_dtype: 293 if that is uint8 `[M, ceil(K / 64), 2]`, from
            `npu_dynamic_mx_quant`.
        scale_dtype: 293 if `scale` is such a one too, as `[ceil(K / 64), N, 2]`.
        group_sizes: `[m, n, k]`, for float32 scales by blocks. Then `pertoken_scale` has one for
            each `m` by `k` tile of `x1`, and `scale` for each `k` by `n` tile of `x2`.

    Returns:
        `[..., M, N]`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: 4-bit floats, `hifloat8`, `y_scale`, scales by groups where both
            operands have 4 bits, and `bias` where only `x2` has.

    Examples:
        >>> import jax.numpy as jnp
        >>> x1, x2 = jnp.array([[2]], jnp.int8), jnp.array([[3]], jnp.int8)
        >>> print(npu_quant_matmul(x1, x2, jnp.array([0.5]), bias=jnp.array([2], jnp.int32)))
        [[4]]
    """
    out_of_scope(y_scale=y_scale)
    x1, x2, scale, offset, token_scale, bias = read(x1, x2, scale, offset, pertoken_scale, bias)
    sizes = () if group_sizes is None else checks.whole_numbers("group_sizes", group_sizes)
    checks.arrays(x1=x1, x2=x2, scale=scale)
    checks.rank("x1", x1, "...", "M", "K")
    checks.rank("x2", x2, "...", "K", "N")
    if x2.dtype == np.int32:
        stated = {"x1_dtype": x1_dtype, "x2_dtype": x2_dtype, "scale_dtype": scale_dtype}
        out_of_scope(**{f"{name} with 4 bits": value for name, value in stated.items()})
        dtype = dtype_numbers.checked("output_dtype", output_dtype, "float16", "bfloat16")
        if x1.dtype == np.int8:
            after = Epilogue(scale, token_scale, bias, offset)
            return four_bits.int8_by_four_bits(x1, x2, after, sizes, dtype)
        x1, x2 = four_bits.both_unpacked(x1, x2, scale, sizes)
    check_operands(x1=(x1, x1_dtype), x2=(x2, x2_dtype))
    shape = product_shape(x1=x1, x2=x2)
    dtype = result_dtype(output_dtype, x1)
    if bias is not None:
        check_bias(bias, dtype)
        is_by_batch = bias.ndim == len(shape) == 3
        expected = (shape[0], 1, shape[2]) if is_by_batch else shape[-1:]
        checks.shape("bias", bias, expected, "[N], or [B, 1, N] for a result with three axes")
    if offset is not None:
        if dtype != np.int8:
            raise ValueError(f"offset needs an output_dtype of int8, got {dtype}")
        _check_vector("offset", offset, shape[-1], "N")

    if is_mx(scale_dtype=scale_dtype, pertoken_scale_dtype=pertoken_scale_dtype):
        _check_mx(x1, x2, token_scale, scale, sizes)
        return mx_product(x1, x2, token_scale, scale, Epilogue(bias=bias, offset=offset), dtype)
    if any(sizes):
        if dtype == np.int32:
            raise ValueError("an output_dtype of int32 is not scaled, and so takes no group_sizes")
        blocks = _checked_blocks(x1, x2, token_scale, scale, sizes)
        after = Epilogue(bias=bias, offset=offset)
        return product(x1, x2, token_scale, scale, after, blocks, dtype)

    scale, offset = epilogue.scale_and_offset(
        "scale",
        scale,
        offset,
        has_token_scale=token_scale is not None,
        operand=x1.dtype,
        result=dtype,
    )
    _check_vector("scale", scale, shape[-1], "N")
    if token_scale is not None:
        _check_vector("pertoken_scale", token_scale, shape[-2], "M")
        token_scale = token_scale[:, None]
    return product(x1, x2, None, None, Epilogue(scale, token_scale, bias, offset), None, dtype)


def check_operands(**operands: tuple[Any, Any]) -> None:
    """Two arrays by name, each with what the argument `name_dtype` says that it is."""
    for name, (array, stated) in operands.items():
        checks.arrays(**{name: array})
        if stated is not None:
            dtype_numbers.checked(f"{name}_dtype", stated, array.dtype.name)
        require_dtype(name, array, "int8", *FLOAT8)
    (first, (a, _)), (second, (b, _)) = operands.items()
    if (a.dtype == np.int8) != (b.dtype == np.int8):
        raise TypeError(
            f"{first} and {second} must both be int8 or neither, got {a.dtype}, {b.dtype}"
        )


def result_dtype(output_dtype: Any, operand: Any) -> np.dtype:
    exact = ["int32"] if operand.dtype == np.int8 else []
    spelled = "int8" if output_dtype is None else output_dtype
    return dtype_numbers.checked(
        "output_dtype", spelled, "int8", "float16", "bfloat16", "float32", *exact
    )


def check_bias(bias: Any, result: np.dtype) -> None:
    floats = [] if result == np.int32 else ["float16", "bfloat16", "float32", "float64"]
    require_dtype("bias", bias, "int32", *floats)


def is_mx(**stated: Any) -> bool:
    """From the arguments that state the two scales' dtypes."""
    floats = "float32", "bfloat16", "float8_e8m0fnu"
    answers = {
        value is not None and dtype_numbers.checked(name, value, *floats) == jnp.float8_e8m0fnu
        for name, value in stated.items()
    }
    if len(answers) > 1:
        raise ValueError(f"{' and '.join(stated)} must both be {mx.SCALE_DTYPE}, or neither")
    return answers.pop()


def check_mx_scale(name: str, scale: Any, expected: tuple[int, ...], why: str) -> None:
    require_dtype(name, scale, "uint8", "float8_e8m0fnu")
    checks.shape(name, scale, expected, why)


def _check_vector(name: str, values: Any, length: int, letter: str) -> None:
    checks.floats(**{name: values})
    if values.shape not in ((1,), (length,)):
        raise ValueError(f"{name} must be [1] or [{letter}], which is {length}, got {values.shape}")


def _check_mx(x1: Any, x2: Any, token_scale: Any, scale: Any, sizes: tuple[int, ...]) -> None:
    require_dtype("x1", x1, *FLOAT8)
    if any(sizes) and sizes != (1, 1, mx.BLOCK):
        raise ValueError(f"with these scales group_sizes must be [1, 1, 32] or None, got {sizes}")
    pairs = mx.pairs_in(x1.shape[-1])
    check_mx_scale("pertoken_scale", token_scale, (*x1.shape[:-1], pairs, 2), "[M, K / 64, 2]")
    check_mx_scale("scale", scale, (*x2.shape[:-2], pairs, x2.shape[-1], 2), "[K / 64, N, 2]")


def _checked_blocks(x1: Any, x2: Any, token_scale: Any, scale: Any, sizes: Any) -> Any:
    if len(sizes) != 3 or min(sizes) < 1:
        raise ValueError(f"group_sizes must be three positive sizes, [m, n, k], got {sizes}")
    m, n, k = sizes
    blocks = (*[1] * (x1.ndim - 2), m, k), (*[1] * (x2.ndim - 2), k, n)
    named = {"pertoken_scale": token_scale, "scale": scale}
    checks.floats(**named)
    for (name, array), operand, block in zip(named.items(), (x1, x2), blocks, strict=True):
        why = f"one for each tile, with group_sizes {sizes}"
        checks.shape(name, array, scale_shape(operand.shape, block), why)
    return blocks


@partial(jax.jit, static_argnums=(5, 6))
def product(
    x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, after: Epilogue, blocks: Any, dtype: np.dtype
) -> jax.Array:
    x1_block, x2_block = blocks or (None, None)
    fits_int32 = not checks.is_static(x1.shape[-1]) or x1.shape[-1] <= EXACT_TERMS
    is_exact = x1.dtype == np.int8 and blocks is None and (fits_int32 or dtype == np.int32)
    summed_in = jnp.int32 if is_exact else jnp.float32
    sums = quantized_matmul(
        x1, x2, x1_scale, x2_scale, dtype=summed_in, lhs_block=x1_block, rhs_block=x2_block
    )
    return epilogue.finished(sums, after, dtype)


@partial(jax.jit, static_argnums=5)
def mx_product(x1: Any, x2: Any, x1_scale: Any, x2_scale: Any, after: Epilogue, dtype: Any) -> Any:
    inner = x1.shape[-1]
    x1_scale = mx.for_each_value(x1_scale, x1.ndim - 1, inner)
    x2_scale = mx.for_each_value(x2_scale, x2.ndim - 2, inner)
    return product(x1, x2, x1_scale, x2_scale, after, None, dtype)


@ascend_operator
def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int | None = 0
) -> jax.Array:
    """Packs each scale with its offset, for `npu_quant_matmul`.

    In JAX: floats go straight to `npujax.quantized_matmul`.

    Args:
        scale: `[N]` floats, of which the top 19 bits are kept.
        offset: `[N]` floats, which are rounded and clamped from -256 to 255. Either may be `[1]`.

    Returns:
        An int64 array, even with x64 off.

    Raises:
        ValueError: A shape is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: A nonzero `round_mode`.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(hex(npu_trans_quant_param(jnp.array([1.0])).item()))
        0x40003f800000
    """
    require_mode("round_mode", 0 if round_mode is None else round_mode, 0)
    scale, offset = read(scale, offset)
    checks.floats(scale=scale)
    if offset is not None:
        checks.floats(offset=offset)
        if offset.shape != scale.shape and not (
            offset.ndim == scale.ndim and 1 in (offset.size, scale.size)
        ):
            raise ValueError(
                f"offset must have the shape of scale, {scale.shape}, unless either holds one"
                f" number, got {offset.shape}"
            )
    with jax.enable_x64():
        return epilogue.packed(scale, offset)


@ascend_operator
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: None = None,
    quant_offset: None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: None = None,
) -> jax.Array:
    """`x @ ((weight + antiquant_offset) * antiquant_scale) + bias`.

    In JAX: `npujax.quantized_matmul`.

    Args:
        x: `[M, K]` floats.
        weight: `[K, N]`, of int8. As int32 it is from `npu_convert_weight_to_int4pack`, or is the
            transpose of such an array. The other arguments still have the unpacked `N`.
        antiquant_scale: One number, `[N]`, `[1, N]`, or `[ceil(K / g), N]` for groups of `g` rows.
        antiquant_offset: In that shape. It is **added**, unlike a zero point.
        bias: `[N]` or `[1, N]`.
        antiquant_group_size: `g`, or 0 for no groups.
        inner_precise: It has no effect.

    Returns:
        `[M, N]`, in the dtype of `x`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `quant_scale`, `quant_offset`, `weight_dtype`, and int64 scales.

    Examples:
        >>> import jax.numpy as jnp
        >>> x, weight = jnp.ones((1, 1)), jnp.array([[3]], jnp.int8)
        >>> print(npu_weight_quant_batchmatmul(x, weight, jnp.array([0.5]), jnp.array([1.0])))
        [[2.]]
    """
    out_of_scope(quant_scale=quant_scale, quant_offset=quant_offset, weight_dtype=weight_dtype)
    x, weight, scale, offset, bias = read(x, weight, antiquant_scale, antiquant_offset, bias)
    checks.floats(x=x)
    checks.rank("x", x, "M", "K")
    require_dtype("weight", weight, "int8", "int32")
    checks.rank("weight", weight, "K", "N")
    shape = nibbles.weight_shape("weight", weight, x.shape[1])
    unpacked: Any = jax.ShapeDtypeStruct(shape, np.int8)
    _, columns = product_shape(x=x, weight=unpacked)
    group_size = checks.whole("antiquant_group_size", antiquant_group_size, 0, 2**31 - 1) or None

    checks.arrays(antiquant_scale=scale)
    if scale.dtype in (np.int64, np.uint64):
        raise NotImplementedError("an antiquant_scale of int64 is not implemented")
    checks.floats(antiquant_scale=scale)
    if offset is not None:
        checks.alike(antiquant_scale=scale, antiquant_offset=offset)
    if group_size is None:
        checks.broadcasts("antiquant_scale", scale, (1, columns), "with no antiquant_group_size")
    else:
        expected = scale_shape(shape, (group_size, 1))
        checks.shape("antiquant_scale", scale, expected, "[K / antiquant_group_size, N]")
    if bias is not None:
        checks.floats(bias=bias)
        checks.shape("bias", bias, (1, columns) if bias.ndim == 2 else (columns,), "[N] or [1, N]")
    return weight_product(x, weight, scale, offset, bias, group_size)


@partial(jax.jit, static_argnums=5)
def weight_product(x: Any, weight: Any, scale: Any, offset: Any, bias: Any, size: Any) -> Any:
    weight = nibbles.as_weight("weight", weight, x.shape[1])
    block = None if size is None else (size, 1)
    if offset is not None:
        offsets = spread(offset, block, weight.shape).astype(jnp.float32)
        weight = weight.astype(jnp.float32) + offsets
    bias = None if bias is None else bias.ravel()
    return quantized_matmul(x, weight, None, scale, bias, dtype=x.dtype, rhs_block=block)


def _product_limits(x1: Any, x2: Any, scale: Any, pertoken_scale: Any) -> None:
    """The operands have 2 to 6 axes. `scale` is float32, bfloat16 or int64, and `pertoken_scale` is
    float32, unless both are uint8.
    """
    card.ranks(2, 3, 4, 5, 6, x1=x1, x2=x2)
    if scale.element_size() > 1:
        card.dtypes("float32", "bfloat16", "int64", "uint64", scale=scale)
        card.dtypes("float32", pertoken_scale=pertoken_scale)


def _product_padding(x1: Any, x2: Any, group_sizes: Any) -> Padding | None:
    if (x1.ndim, x2.ndim) != (2, 2) or (group_sizes and group_sizes[0] > 1):
        return None
    rows = (Varying(x1.shape[:1], least=1),)
    return Padding({"x1": rows, "pertoken_scale": rows}, {"y": rows})


def _packing_limits(scale: Any, offset: Any) -> None:
    """The tensors are float32."""
    card.dtypes("float32", scale=scale, offset=offset)


def _weight_limits(
    x: Any, weight: Any, antiquant_scale: Any, antiquant_offset: Any, antiquant_group_size: int
) -> None:
    """`x` is float16 or bfloat16, and the scale and the offset have its dtype. With 4 bits, a group
    size is a multiple of 32 below `K`.
    """
    card.halves(x=x)
    if card.dtype_name(weight) == "int32" and antiquant_group_size and x.ndim == 2:
        rule = f"antiquant_group_size must be a multiple of 32 below {x.shape[1]}"
        fits = antiquant_group_size % 32 == 0 and antiquant_group_size < x.shape[1]
        card.require(fits, rule, antiquant_group_size)
    if antiquant_scale.is_floating_point():  # The operator has its own error for int64.
        given = {"antiquant_scale": antiquant_scale, "antiquant_offset": antiquant_offset}
        card.dtypes(card.dtype_name(x), **given)


def _weight_padding(x: Any) -> Padding:
    rows = (Varying(x.shape[:1], least=1),)
    return Padding({"x": rows}, {"y": rows})


OPERATORS = [
    Operator(
        npu_quant_matmul,
        Schema(["y"]),
        CardRules(_product_limits, needs_950=card.float8_needs_950),
        Execution(_product_padding),
        NO_BACKWARD,
    ),
    Operator(
        npu_trans_quant_param, Schema(["y"]), CardRules(_packing_limits), autograd=NO_BACKWARD
    ),
    Operator(
        npu_weight_quant_batchmatmul,
        Schema(["y"], types={"weight_dtype": "int?"}),
        CardRules(_weight_limits),
        Execution(_weight_padding),
        NO_BACKWARD,
    ),
]
