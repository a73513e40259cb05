"""`npu_grouped_matmul` for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Layout, Padding, Varying
from npujax._ascend.matmul import grouped as ascend
from npujax._ascend.quantization.operators_stand_in import float8_needs_950


def _limits(
    x: list[Any],
    weight: list[Any],
    bias: list[Any] | None,
    group_list: Any,
    group_type: int | None,
    group_list_type: int | None,
    **_: Any,
) -> None:
    """An `x` that is not quantized is float16, bfloat16 or float32. Then `bias` is float16 for a
    float16 `x`, and otherwise float32. `group_list` is int64 and has at most 1024 groups. A list
    holds at most 128 tensors.
    """
    for name, arrays in {"x": x, "weight": weight, "bias": bias or []}.items():
        card.require(len(arrays) <= 128, f"{name} must hold at most 128 tensors", len(arrays))
    if isinstance(group_list, list):
        return  # It is out of scope, as the operator will say.
    if not x:
        return  # The operator has its own error for this.
    if x[0].is_floating_point() and x[0].element_size() > 1:
        card.floats(x=x[0])
        bias_dtype = "float16" if card.dtype_name(x[0]) == "float16" else "float32"
        for one_bias in bias or []:
            card.dtypes(bias_dtype, bias=one_bias)
    if group_list is None:
        return
    card.dtypes("int64", group_list=group_list)
    if group_type not in (0, 2) or group_list_type == 2 or any(part.ndim != 2 for part in x):
        return
    card.ranks(1, group_list=group_list)
    entries = group_list.tolist()
    card.require(len(entries) <= 1024, "group_list must have at most 1024 groups", len(entries))
    covered = sum(entries) if group_list_type == 1 else max(entries, default=0)
    rows = x[0].shape[1] if group_type == 2 else sum(len(part) for part in x)
    card.require(covered <= rows, f"group_list must cover at most the {rows} rows", covered)


def _padding(x: list[Any], group_type: int | None, group_list: Any, **_: Any) -> Padding | None:
    if group_type == -1:
        layouts: list[Layout] = [(Varying(part.shape[:-1]),) for part in x]
        return Padding({"x": layouts}, {"y": layouts})
    if len(x) != 1 or x[0].ndim != 2 or group_list is None:
        return None
    if card.dtype_name(x[0]).startswith(
        "float8"
    ):  # The shapes of its scales have several meanings.
        return None
    if group_type == 2:
        summed = Varying(x[0].shape[1:])
        return Padding({"x": [(None, summed)], "weight": [(summed,)]}, {})
    rows = (Varying(x[0].shape[:1]),)  # Those past the groups' total cost nothing.
    return Padding({"x": [rows], "per_token_scale": [rows]}, {"y": [rows]})


_LACKING = "offset", "activation_input", "activation_quant_scale", "activation_quant_offset"
OPERATORS = [
    card.Operator(
        ascend.npu_grouped_matmul,
        "Tensor[] y",
        types={
            **dict.fromkeys(_LACKING, "Tensor[]?"),
            "tuning_config": "int[]?",
            "output_dtype": "ScalarType?",
        },
        # Without this overload a list would fail to match the schema, and not be told why.
        overloads={"List": {"group_list": "int[]?"}},
        differentiable=0,
        limits=_limits,
        padding=_padding,
        needs_950=float8_needs_950,
    )
]
