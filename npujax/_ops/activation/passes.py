"""The passes, each with its call of cpu.cc, which has the logistic gates."""

import math
from typing import Any

import jax
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.activation import formula
from npujax._ops.activation.formula import Input, Unit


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


def _forward_kernel(run: Run, given: Input, *, unit: Unit) -> jax.Array:
    x, factor = given if isinstance(given, tuple) else (given, None)
    inputs = {"x": x, "factor": factor}
    results = {"y": ShapeDtypeStruct(result_shape(x, unit), x.dtype)}
    (y,) = run("activation_forward", inputs=inputs, results=results, **_numbers(x, unit))
    return y


def _backward_kernel(run: Run, grad: jax.Array, given: Input, *, unit: Unit) -> Input:
    x, factor = given if isinstance(given, tuple) else (given, None)
    inputs, results = {"grad": grad, "x": x, "factor": factor}, {"dx": x, "dfactor": factor}
    dx, dfactor = run("activation_backward", inputs=inputs, results=results, **_numbers(x, unit))
    return dx if factor is None else (dx, dfactor)


def _declines(*arrays: Input, unit: Unit) -> str | None:
    return "has no exact GELU" if unit.gate is formula.ERF_GELU else None


forward = Pass(
    formula.activation_forward,
    [cpu_kernel(_forward_kernel, KERNEL_FLOATS, declines=_declines)],
    name="activation",
)
backward = Pass(
    formula.activation_backward,
    [cpu_kernel(_backward_kernel, KERNEL_FLOATS, declines=_declines)],
    name="activation, backward",
)
