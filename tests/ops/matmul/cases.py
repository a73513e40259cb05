import functools

import numpy as np

import npujax
from npujax._core import checks
from tests.case import CALLS, of_call

LIKE_LHS = object()


@functools.wraps(npujax.quantized_matmul)
def quantized_matmul(lhs, dtype, **others):
    """The shared tests expect a result in the dtype of the input."""
    is_float = getattr(lhs, "dtype", None) in checks.FLOATS
    own = lhs.dtype if is_float else np.float32
    return npujax.quantized_matmul(lhs, dtype=own if dtype is LIKE_LHS else dtype, **others)


OPERATORS = [
    of_call("linear", ignoring=["precision"], forward_kernels=("linear_products",)),
    of_call(
        "grouped_matmul",
        ignoring=["precision"],
        is_tokenwise=False,
        forward_kernels=("grouped_rows",),
        backward_kernels=("grouped_outer",),
    ),
    of_call(
        "quantized_matmul",
        f=quantized_matmul,
        options=CALLS["quantized_matmul"].options | {"dtype": LIKE_LHS},
        forward_kernels=("int8_weight_product",),
    ),
]
