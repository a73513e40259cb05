import numpy as np

import npujax
from npujax import compat, reference
from npujax._ops.loss.reference import log_softmax
from tests.case import Case


def npu_cross_entropy_loss(input, target, lse_square_scale_for_zloss, return_zloss, **options):
    loss = np.atleast_1d(reference.cross_entropy(input, target, **options))
    return loss, log_softmax(input), np.zeros(0), np.zeros(0)


def on_one_device(exact):
    return lambda axis_name=None, **arguments: exact(**arguments)


def labels(tokens):
    return tokens % 5


SMOOTHING = {"label_smoothing": 0.125}
OPERATORS = [
    Case(
        npujax.cross_entropy,
        on_one_device(reference.cross_entropy),
        {"logits": "t,5", "weight": "5"},
        SMOOTHING,
        per_token={"labels": labels},
        positive=("weight",),
        forward_kernels=("cross_entropy_forward",),
        backward_kernels=("cross_entropy_backward",),
    ),
    Case(
        npujax.linear_cross_entropy,
        on_one_device(reference.linear_cross_entropy),
        {"x": "t,4", "weight": "5,4"},
        SMOOTHING,
        {"logits_soft_cap": 3.0},
        per_token={"labels": labels},
        forward_kernels=("linear_products", "cross_entropy_forward"),
        backward_kernels=("cross_entropy_backward", "write_pages"),
    ),
]
ASCEND = [
    Case(
        compat.npu_cross_entropy_loss,
        npu_cross_entropy_loss,
        {"input": "t,5", "weight": "5"},
        SMOOTHING,
        per_token={"target": labels},
        positive=("weight",),
    )
]
