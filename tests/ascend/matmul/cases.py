import numpy as np

from npujax import compat, reference
from tests.case import Case
from tests.helpers import f64


def exact_gradients(grad, x, weight):
    lead = list(range(x.ndim - 1))
    return grad @ weight, np.tensordot(grad, x, (lead, lead)), grad.sum(tuple(lead))


def npu_linear(input, weight, bias):
    return reference.linear(input, weight, bias)


def npu_linear_backward(grad, input, weight):
    dx, dweight, _ = exact_gradients(f64(grad), f64(input), f64(weight))
    return dx, dweight


def npu_grouped_matmul(x, weight, bias, **options):
    """Each array as the list of one that the operator takes."""
    x, weight, bias = ([a] if hasattr(a, "shape") else a for a in (x, weight, bias))
    return compat.npu_grouped_matmul(x, weight, bias=bias, **options)


def exact(x, weight, bias, group_list, group_list_type=0, **_):
    sizes = group_list if group_list_type else np.diff(group_list, prepend=0)
    return [reference.grouped_matmul(x, weight, sizes, bias)]


ASCEND = [
    Case(compat.npu_linear, npu_linear, {"input": "t,5", "weight": "4,5", "bias": "4"}),
    Case(
        compat.npu_linear_backward,
        npu_linear_backward,
        {"grad": "t,4", "input": "t,5", "weight": "4,5"},
    ),
    Case(
        npu_grouped_matmul,
        exact,
        {"x": "t,5", "weight": "3,5,4", "bias": "3,4"},
        options={"group_list": np.array([2, 2, 3]), "split_item": 2, "group_type": 0},
    ),
]
