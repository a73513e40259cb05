"""The family's rows of the table of example calls."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from npujax._core.calls import TOKENS, Call, Size, uneven_lengths
from npujax._ops.matmul.grouped import grouped_matmul
from npujax._ops.matmul.linear import linear
from npujax._ops.matmul.quantized import quantized_matmul
from npujax._ops.quantization.weight import QuantizedWeight


def calls(size: Size) -> list[Call]:
    inputs, outputs, groups = size.width, size.outputs, size.groups
    grouped = {"lhs": (TOKENS, inputs), "rhs": (groups, inputs, outputs)}
    integers = np.random.default_rng(0).integers(-128, 128, 100_003, np.int8)
    weight = {"rhs": np.resize(integers, (inputs, outputs)), "lhs_scale": None, "dtype": size.dtype}
    scaled, small = {"rhs_scale": (1, outputs), "bias": (outputs,)}, {"rhs_scale": 1 / 128}

    def in_bits(bits: int) -> dict[str, QuantizedWeight]:
        values: Any = np.resize(integers, (outputs, (inputs * bits + 7) // 8))
        scales: Any = np.resize(
            (integers / 2 ** (bits + 7)).astype(jnp.bfloat16), (outputs, -(-inputs // 32))
        )
        layout = {"bits": bits, "group_size": 32, "input_axis": -1, "missing_inputs": -inputs % 32}
        return {"weight": QuantizedWeight(values, scales, **layout, dtype=np.dtype(size.dtype))}

    return [
        Call(linear, {"x": (TOKENS, inputs), "weight": (outputs, inputs), "bias": (outputs,)}),
        Call(linear, {"x": (3, inputs)}, options=in_bits(4), variant="linear, 3 rows by 4 bits"),
        Call(linear, {"x": (TOKENS, inputs)}, options=in_bits(8), variant="linear, by 8 bits"),
        Call(
            grouped_matmul,
            grouped | {"bias": (groups, outputs)},
            per_token={"group_sizes": uneven_lengths(groups)},
        ),
        Call(
            grouped_matmul,
            grouped,
            per_token={"group_sizes": uneven_lengths(groups, most=size.tokens - 3)},
            variant="grouped_matmul, rows left",
        ),
        Call(quantized_matmul, {"lhs": (TOKENS, inputs)} | scaled, options=weight, scales=small),
        Call(
            quantized_matmul,
            {"lhs": (3, inputs)} | scaled,
            options=weight,
            scales=small,
            variant="quantized_matmul, 3 rows",
        ),
    ]
