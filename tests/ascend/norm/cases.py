import numpy as np

from npujax import compat, reference
from tests.case import Case
from tests.helpers import f64

EPSILON = {"epsilon": 0.125}


def exact_rstd(x, gamma, epsilon):
    mean = np.mean(f64(x) ** 2, tuple(range(-gamma.ndim, 0)), keepdims=True)
    return 1 / np.sqrt(mean + epsilon)


def npu_rms_norm(self, gamma, epsilon):
    return reference.rms_norm(self, gamma, epsilon=epsilon), exact_rstd(self, gamma, epsilon)


def npu_rms_norm_backward(dy, self, gamma, rstd):
    dy, gamma, rstd, n = f64(dy), f64(gamma), f64(rstd), f64(self) * f64(rstd)
    mean = np.mean(dy * gamma * n, tuple(range(-gamma.ndim, 0)), keepdims=True)
    return rstd * (dy * gamma - n * mean), (dy * n).sum(tuple(range(n.ndim - gamma.ndim)))


def npu_add_rms_norm(x1, x2, gamma, epsilon):
    total = f64(x1) + f64(x2)
    return *npu_rms_norm(total, gamma, epsilon), total


ASCEND = [
    Case(compat.npu_rms_norm, npu_rms_norm, {"self": "t,5", "gamma": "5"}, EPSILON),
    Case(
        compat.npu_rms_norm_backward,
        npu_rms_norm_backward,
        {"dy": "t,5", "self": "t,5", "gamma": "5", "rstd": "t,1"},
        positive=("rstd",),
    ),
    Case(
        compat.npu_add_rms_norm, npu_add_rms_norm, {"x1": "t,5", "x2": "t,5", "gamma": "5"}, EPSILON
    ),
]
