"""The passes, each with its call of kernel.cc, which has the logistic gates."""

import math
from typing import Any

import jax
from jax import ShapeDtypeStruct

from npujax._core.dispatch import Pass
from npujax._core.native import Run
from npujax._ops.activation import formula
from npujax._ops.activation.formula import Unit


def result_shape(x: Any, unit: Unit) -> tuple[int, ...]:
    return tuple(size // 2 if axis == unit.axis else size for axis, size in enumerate(x.shape))


def _numbers(x: jax.Array, unit: Unit) -> dict[str, Any]:
    assert unit.gate is not None
    return {
        **unit.gate._asdict(),
        "saturated": formula.SATURATED,
        "width": math.prod(result_shape(x, unit)[unit.axis :]),
        "activates_first": unit.activates_first,
    }


def _forward_kernel(run: Run, x: jax.Array, *, unit: Unit) -> jax.Array:
    results = {"y": ShapeDtypeStruct(result_shape(x, unit), x.dtype)}
    (y,) = run("activation_forward", inputs={"x": x}, results=results, **_numbers(x, unit))
    return y


def _backward_kernel(run: Run, grad: jax.Array, x: jax.Array, *, unit: Unit) -> jax.Array:
    inputs = {"grad": grad, "x": x}
    (dx,) = run("activation_backward", inputs=inputs, results={"dx": x}, **_numbers(x, unit))
    return dx


_forward = Pass(formula.activation_forward, _forward_kernel)
_backward = Pass(formula.activation_backward, _backward_kernel)


def forward(x: jax.Array, unit: Unit) -> jax.Array:
    return (_forward if unit.gate else _forward.formula)(x, unit=unit)


def backward(grad: jax.Array, x: jax.Array, unit: Unit) -> jax.Array:
    return (_backward if unit.gate else _backward.formula)(grad, x, unit=unit)
