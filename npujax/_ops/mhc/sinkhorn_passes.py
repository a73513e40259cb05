"""The passes, each with its call of kernel.cc."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import FLOATS, Form, cpu_kernel, for_accelerators
from npujax._dispatch.passes import Pass
from npujax._ops.mhc import sinkhorn_formula as formula


def _forward_kernel(run: Run, x: jax.Array, eps: jax.Array, *, num_iters: int) -> jax.Array:
    (y,) = run(
        "sinkhorn_forward",
        inputs={"x": x, "eps": eps},
        results={"y": ShapeDtypeStruct(x.shape, eps.dtype)},
        n=x.shape[-1],
        num_iters=num_iters,
    )
    return y


def _backward_kernel(
    run: Run, grad: jax.Array, x: jax.Array, eps: jax.Array, *, num_iters: int
) -> tuple[jax.Array, ...]:
    return run(
        "sinkhorn_backward",
        inputs={"grad": grad, "x": x, "eps": eps},
        results={"dx": x, "deps": ShapeDtypeStruct(x.shape[:-2], eps.dtype)},
        n=x.shape[-1],
        num_iters=num_iters,
    )


_MOST_UNROLLED = 32


def _unrolled(its_formula: Callable[..., Any]) -> Form:
    """An accelerator starts a kernel or more for each step of a loop, and these steps are tiny."""

    def declines(*arrays: jax.Array, num_iters: int) -> str | None:
        is_long = num_iters > _MOST_UNROLLED
        return f"is slow to compile past {_MOST_UNROLLED} iterations" if is_long else None

    return for_accelerators(partial(its_formula, unroll=True), declines)


forward = Pass(
    formula.sinkhorn_forward,
    [cpu_kernel(_forward_kernel, FLOATS, least_size=2**7), _unrolled(formula.sinkhorn_forward)],
    name="mhc_sinkhorn",
    tokenwise=True,
    parameters=("eps",),
)
backward = Pass(
    formula.sinkhorn_backward,
    [cpu_kernel(_backward_kernel, FLOATS), _unrolled(formula.sinkhorn_backward)],
    name="mhc_sinkhorn, backward",
    tokenwise=True,
    parameters=("eps",),
)
