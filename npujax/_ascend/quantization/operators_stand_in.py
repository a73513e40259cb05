"""Quantization for the stand-in: the card's limits, and how a call is padded."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.padding import Padding, Varying, by_token
from npujax._ascend.matmul import quantized as ascend_products
from npujax._ascend.quantization import operators as ascend


def float8_needs_950(**arguments: Any) -> Iterator[str]:
    """Whether float8 is an operand's dtype, or the one that is asked for."""
    asked = arguments.get("dst_type", arguments.get("dtype"))
    values = [
        v for value in arguments.values() for v in (value if isinstance(value, list) else [value])
    ]
    names = [card.dtype_name(value) for value in values if hasattr(value, "dtype")]
    if any(name.startswith("float8") for name in (*names, dtype_numbers.name_of(asked))):
        yield "float8"


def _static_limits(self: Any, scales: Any, **_: Any) -> None:
    """The input and the scales are float16, bfloat16 or float32."""
    card.floats(self=self, scales=scales)


def _dynamic_limits(input: Any = None, x: Any = None, **_: Any) -> None:
    """The input is float16 or bfloat16, with at least two axes."""
    card.halves(input=input, x=x)
    rank = (x if input is None else input).ndim
    card.require(rank >= 2, "the input must have at least two axes", rank)


def _grouped_limits(x: Any, group_index: Any, **_: Any) -> None:
    """`x` is float16 or bfloat16. `group_index` is int32, and ends with the number of rows."""
    card.halves(x=x)
    card.dtypes("int32", group_index=group_index)
    card.ranks(1, group_index=group_index)
    card.ranks(2, x=x)
    last = group_index.tolist()[-1:]
    card.require(last == [len(x)], f"group_index must end with the {len(x)} rows of x", last)


def _dynamic_padding(input: Any, group_index: Any, quant_mode: str, **_: Any) -> Padding | None:
    if quant_mode != "pertoken" or group_index is not None:
        return None
    return by_token(input.shape[:-1], arguments=["input"], results=["q", "scale"])


def _product_limits(x1: Any, x2: Any, scale: Any, pertoken_scale: Any, **_: Any) -> None:
    """The operands have 2 to 6 axes. `scale` is float32, bfloat16 or int64, and `pertoken_scale` is
    float32, unless both are uint8.
    """
    card.ranks(2, 3, 4, 5, 6, x1=x1, x2=x2)
    if scale.element_size() > 1:
        card.dtypes("float32", "bfloat16", "int64", "uint64", scale=scale)
        card.dtypes("float32", pertoken_scale=pertoken_scale)


def _product_padding(x1: Any, x2: Any, group_sizes: Any, **_: Any) -> Padding | None:
    if (x1.ndim, x2.ndim) != (2, 2) or (group_sizes and group_sizes[0] > 1):
        return None
    rows = (Varying(x1.shape[:1], least=1),)
    return Padding({"x1": rows, "pertoken_scale": rows}, {"y": rows})


def _packing_limits(scale: Any, offset: Any, **_: Any) -> None:
    """The tensors are float32."""
    card.dtypes("float32", scale=scale, offset=offset)


def _weight_limits(x: Any, antiquant_scale: Any, antiquant_offset: Any, **_: Any) -> None:
    """`x` is float16 or bfloat16, and the scale and the offset have its dtype."""
    card.halves(x=x)
    if antiquant_scale.is_floating_point():  # The operator has its own error for int64.
        given = {"antiquant_scale": antiquant_scale, "antiquant_offset": antiquant_offset}
        card.dtypes(card.dtype_name(x), **given)


def _weight_padding(x: Any, **_: Any) -> Padding:
    rows = (Varying(x.shape[:1], least=1),)
    return Padding({"x": rows}, {"y": rows})


_operator = partial(card.Operator, differentiable=0, needs_950=float8_needs_950)
_dynamic = partial(_operator, results="Tensor q, Tensor scale", limits=_dynamic_limits)
OPERATORS = [
    _operator(ascend.npu_quantize, "Tensor q", limits=_static_limits),
    _dynamic(ascend.npu_dynamic_quant, padding=_dynamic_padding),
    _dynamic(ascend.npu_dynamic_block_quant),
    _dynamic(ascend.npu_dynamic_mx_quant),
    _dynamic(
        ascend.npu_dynamic_mx_quant_with_dual_axis,
        results="Tensor q1, Tensor scale1, Tensor q2, Tensor scale2",
    ),
    _dynamic(ascend.npu_grouped_dynamic_mx_quant, limits=_grouped_limits),
    _operator(
        ascend_products.npu_quant_matmul,
        "Tensor y",
        limits=_product_limits,
        padding=_product_padding,
    ),
    _operator(
        ascend_products.npu_trans_quant_param, "Tensor y", limits=_packing_limits, needs_950=None
    ),
    _operator(
        ascend_products.npu_weight_quant_batchmatmul,
        "Tensor y",
        types={"weight_dtype": "int?"},
        limits=_weight_limits,
        padding=_weight_padding,
        needs_950=None,
    ),
]
