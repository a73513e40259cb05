"""The passes, each with its call of kernel.cc."""

import jax
from jax import ShapeDtypeStruct

from npujax._core.dispatch import Pass
from npujax._core.forms import FLOATS, cpu_kernel
from npujax._core.native import Run
from npujax._ops.sinkhorn import formula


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


forward = Pass(
    formula.sinkhorn_forward,
    [cpu_kernel(_forward_kernel, FLOATS, least_size=2**7)],
    tokenwise=True,
    parameters=("eps",),
)
backward = Pass(
    formula.sinkhorn_backward,
    [cpu_kernel(_backward_kernel, FLOATS)],
    tokenwise=True,
    parameters=("eps",),
)
