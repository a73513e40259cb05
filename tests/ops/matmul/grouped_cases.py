import numpy as np

import npujax
from npujax import compat, reference
from tests.case import Case, split_unevenly


def grouped_matmul(precision=None, **arguments):
    return reference.grouped_matmul(**arguments)


def npu_grouped_matmul(x, weight, bias, **options):
    """Each array as the list of one that the operator takes."""
    x, weight, bias = ([a] if hasattr(a, "shape") else a for a in (x, weight, bias))
    return compat.npu_grouped_matmul(x, weight, bias=bias, **options)


def exact(x, weight, bias, group_list, group_list_type=0, **_):
    sizes = group_list if group_list_type else np.diff(group_list, prepend=0)
    return [reference.grouped_matmul(x, weight, sizes, bias)]


OPERATORS = [
    Case(
        npujax.grouped_matmul,
        grouped_matmul,
        {"lhs": "t,5", "rhs": "3,5,4", "bias": "3,4"},
        per_token={"group_sizes": split_unevenly},
        is_tokenwise=False,
        forward_kernels=("grouped_rows",),
        backward_kernels=("grouped_outer",),
    )
]
ASCEND = [
    Case(
        npu_grouped_matmul,
        exact,
        {"x": "t,5", "weight": "3,5,4", "bias": "3,4"},
        options={"group_list": np.array([2, 2, 3]), "split_item": 2, "group_type": 0},
    )
]
