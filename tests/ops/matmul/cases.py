import numpy as np

import npujax
from npujax import compat, reference
from tests.case import Case
from tests.helpers import f64


def exact_gradients(grad, x, weight):
    lead = list(range(x.ndim - 1))
    return grad @ weight, np.tensordot(grad, x, (lead, lead)), grad.sum(tuple(lead))


def linear(x, weight, bias, precision=None):
    return reference.linear(x, weight, bias)


def npu_linear(input, weight, bias):
    return reference.linear(input, weight, bias)


def npu_linear_backward(grad, input, weight):
    dx, dweight, _ = exact_gradients(f64(grad), f64(input), f64(weight))
    return dx, dweight


OPERATORS = [
    Case(
        npujax.linear,
        linear,
        {"x": "t,5", "weight": "4,5", "bias": "4"},
        forward_kernels=("linear_products",),
    )
]
ASCEND = [
    Case(compat.npu_linear, npu_linear, {"input": "t,5", "weight": "4,5", "bias": "4"}),
    Case(
        compat.npu_linear_backward,
        npu_linear_backward,
        {"grad": "t,4", "input": "t,5", "weight": "4,5"},
    ),
]
