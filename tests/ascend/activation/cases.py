import numpy as np

from npujax import compat, reference
from npujax._ops.activation.reference import gelu
from tests.case import Case
from tests.helpers import f64


def slope(f, x):
    """Of an elementwise function, by central differences."""
    return (f(f64(x) + 1e-6) - f(f64(x) - 1e-6)) / 2e-6


def silu(x):
    return x / (1 + np.exp(-x))


def npu_swiglu_backward(grad_output, self, dim):
    a, b = np.split(f64(self), 2, dim)
    return np.concatenate([grad_output * b * slope(silu, a), grad_output * silu(a)], dim)


def npu_geglu(self, dim, approximate, activate_left):
    activated = np.split(f64(self), 2, dim)[not activate_left]
    y = reference.geglu(self, dim, approximate=approximate, activate_left=activate_left)
    return y, gelu(activated, approximate)


def npu_gelu_backward(grad_output, self, approximate):
    return f64(grad_output) * slope(lambda x: gelu(x, approximate), self)


X, SELF = {"x": "t,6"}, {"self": "t,6"}
ASCEND = [
    Case(compat.npu_swiglu, lambda self, dim: reference.swiglu(self, dim), SELF),
    Case(compat.npu_swiglu_backward, npu_swiglu_backward, {**SELF, "grad_output": "t,3"}),
    Case(compat.npu_geglu, npu_geglu, SELF),
    Case(compat.npu_gelu, lambda self, approximate: gelu(self, approximate), SELF),
    Case(compat.npu_gelu_backward, npu_gelu_backward, {**SELF, "grad_output": "t,6"}),
    Case(compat.npu_fast_gelu, lambda self: reference.fast_gelu(self), SELF),
]
