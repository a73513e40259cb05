import numpy as np

from npujax import compat, reference
from npujax._ops.loss.reference import log_softmax
from tests.case import Case


def npu_cross_entropy_loss(input, target, lse_square_scale_for_zloss, return_zloss, **options):
    loss = np.atleast_1d(reference.cross_entropy(input, target, **options))
    return loss, log_softmax(input), np.zeros(0), np.zeros(0)


def labels(tokens):
    return tokens % 5


SMOOTHING = {"label_smoothing": 0.125}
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
