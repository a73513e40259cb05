"""The family's rows of the table of example calls."""

import numpy as np

from npujax._core.calls import TOKENS, Call, Size, uneven_lengths
from npujax._ops.matmul.grouped import grouped_matmul
from npujax._ops.matmul.linear import linear
from npujax._ops.matmul.quantized import quantized_matmul


def calls(size: Size) -> list[Call]:
    inputs, outputs, groups = size.width, size.outputs, size.groups
    grouped = {"lhs": (TOKENS, inputs), "rhs": (groups, inputs, outputs)}
    integers = np.random.default_rng(0).integers(-128, 128, 100_003, np.int8)
    weight = {"rhs": np.resize(integers, (inputs, outputs)), "lhs_scale": None, "dtype": size.dtype}
    scaled, small = {"rhs_scale": (1, outputs), "bias": (outputs,)}, {"rhs_scale": 1 / 128}
    return [
        Call(linear, {"x": (TOKENS, inputs), "weight": (outputs, inputs), "bias": (outputs,)}),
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
