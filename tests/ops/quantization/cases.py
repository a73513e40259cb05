import functools

import numpy as np

import npujax
from npujax import reference
from npujax._core import checks
from tests.case import Case

LIKE_LHS = object()
WEIGHT = np.random.default_rng(0).integers(-128, 128, (5, 4), np.int8)


@functools.wraps(npujax.quantized_matmul)
def quantized_matmul(lhs, dtype, **others):
    """The shared tests expect a result in the dtype of the input."""
    is_float = getattr(lhs, "dtype", None) in checks.FLOATS
    own = lhs.dtype if is_float else np.float32
    return npujax.quantized_matmul(lhs, dtype=own if dtype is LIKE_LHS else dtype, **others)


OPERATORS = [
    Case(
        npujax.quantize,
        reference.quantize,
        {"x": "t,5"},
        options={"dtype": np.int8, "block": (1, None)},
        forward_kernels=("quantize_rows",),
    ),
    Case(
        quantized_matmul,
        reference.quantized_matmul,
        {"lhs": "t,5", "rhs_scale": "1,4", "bias": "4"},
        options={"rhs": WEIGHT, "lhs_scale": None, "dtype": LIKE_LHS},
        scales={"rhs_scale": 1 / 128},
        forward_kernels=("int8_weight_product",),
    ),
]
ASCEND = []
