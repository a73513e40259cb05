"""The passes, each with its call of cpu.cc."""

import jax
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.norm import formula
from npujax._ops.norm.formula import Gradients, Results


def _forward_kernel(
    run: Run, x: jax.Array, residual: jax.Array | None, gamma: jax.Array, epsilon: jax.Array
) -> Results:
    rstd = ShapeDtypeStruct(x.shape[: -gamma.ndim] + (1,) * gamma.ndim, gamma.dtype)
    inputs = {"x": x, "residual": residual, "gamma": gamma, "epsilon": epsilon}
    results = {"y": x, "rstd": rstd, "total": residual}
    return Results(*run("rms_norm_forward", inputs=inputs, results=results))


def _backward_kernel(
    run: Run, x: jax.Array, gamma: jax.Array, rstd: jax.Array, grads: Results
) -> Gradients:
    dy, drstd, dtotal = grads
    inputs = {"x": x, "gamma": gamma, "rstd": rstd, "dy": dy, "drstd": drstd, "dtotal": dtotal}
    dwide_residual = None if x.dtype == dy.dtype else x
    results = {"dx": dy, "dwide_residual": dwide_residual, "dgamma": gamma, "depsilon": rstd}
    return Gradients(*run("rms_norm_backward", inputs=inputs, results=results))


forward = Pass(
    formula.rms_norm_forward,
    [cpu_kernel(_forward_kernel, KERNEL_FLOATS)],
    name="rms_norm",
    tokenwise=True,
    parameters=("gamma", "epsilon"),
)
backward = Pass(
    formula.rms_norm_backward,
    [cpu_kernel(_backward_kernel, KERNEL_FLOATS)],
    name="rms_norm, backward",
)
