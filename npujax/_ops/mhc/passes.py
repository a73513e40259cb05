"""The passes, each with its calls of the kernels in `cpu`."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import (
    KERNEL_FLOATS,
    Declines,
    Form,
    cpu_kernel,
    for_accelerators,
    mosaic_kernel,
)
from npujax._dispatch.passes import Pass
from npujax._ops.mhc import formula, mosaic, sinkhorn_formula
from npujax._ops.mhc.formula import Gates, PreResults, PreSaved
from npujax._ops.mhc.formula_for_accelerators import FUSED


def _sizes(x: jax.Array) -> dict[str, Any]:
    *token_shape, n, width = x.shape
    return {"tokens": math.prod(token_shape), "n": n, "width": width}


def _post_forward_kernel(
    run: Run, x: jax.Array, h_res: jax.Array | None, h_out: jax.Array, h_post: jax.Array
) -> jax.Array:
    inputs = {"x": x, "h_res": h_res, "h_out": h_out, "h_post": h_post}
    (y,) = run("mhc_post_forward", inputs=inputs, results={"y": x}, **_sizes(x))
    return y


def _post_backward_kernel(
    run: Run,
    grad: jax.Array,
    x: jax.Array,
    h_res: jax.Array | None,
    h_out: jax.Array,
    h_post: jax.Array,
) -> tuple[jax.Array, ...]:
    dx, dh_res, dh_out, dh_post = run(
        "mhc_post_backward",
        inputs={"grad": grad, "x": x, "h_res": h_res, "h_out": h_out, "h_post": h_post},
        results={
            "dx": None if h_res is None else x,
            "dh_res": h_res,
            "dh_out": h_out,
            "dh_post": h_post,
        },
        **_sizes(x),
    )
    return grad if h_res is None else dx, dh_res, dh_out, dh_post


def _pre_forward_kernel(run: Run, x: jax.Array, gates: Gates, *, groups: int) -> PreResults:
    *token_shape, n, width = x.shape

    def per_token(*sizes: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*token_shape, *sizes), jnp.float32)

    results = {
        "h_in": ShapeDtypeStruct((*token_shape, width), x.dtype),
        "h_post": per_token(n) if groups > 1 else None,
        "h_res": per_token(n, n) if groups > 2 else None,
        "inv_rms": per_token(),
        "h_mix": per_token(len(gates.bias)),
        "h_pre": per_token(n),
    }
    inputs = {"x": x, **gates._asdict()}
    return PreResults(*run("mhc_pre_forward", inputs=inputs, results=results, **_sizes(x)))


def _pre_backward_kernel(
    run: Run,
    x: jax.Array,
    gates: Gates,
    saved: PreSaved,
    grads: PreResults,
    dx_added: jax.Array | None,
) -> tuple[jax.Array, Gates]:
    (dh_pre,) = run(
        "mhc_pre_gate_gradient",
        inputs={"x": x, "dh_in": grads.h_in},
        results={"dh_pre": saved.h_pre},
        **_sizes(x),
    )
    terms = formula.token_terms(x, gates, saved, grads, dh_pre)
    dweights = ShapeDtypeStruct((_token_parts(x), *gates.weight.shape), jnp.float32)
    dx, dweights = run(
        "mhc_pre_stream_gradients",
        inputs={
            "x": x,
            "weight": gates.weight,
            "h_pre": saved.h_pre,
            "dh_in": grads.h_in,
            "dh_mix": terms.dh_mix,
            "x_factor": terms.x_factor,
            "dx_added": dx_added,
        },
        results={"dx": x, "dweights": dweights},
        **_sizes(x),
    )
    dweight = reduce(jnp.add, jnp.unstack(dweights))

    def sum_like(terms: jax.Array, param: jax.Array) -> jax.Array:
        (total,) = run("mhc_pre_sum_rows", inputs={"rows": terms}, results={"total": param})
        return total

    return dx, terms.gate_gradients(gates, dweight, sum_like)


def _token_parts(x: jax.Array) -> int:
    """How many parts the sum over the tokens needs for narrow streams to fill the threads.

    It follows from the shape alone, so the sum is the same on any number of threads.
    """
    sizes = _sizes(x)
    for_narrow_streams = 2**14 // (sizes["n"] * sizes["width"])
    return max(1, min(for_narrow_streams, sizes["tokens"] // 256, 16))


def _in_mosaic(function: Callable[..., Any], declines: Declines) -> Form:
    return mosaic_kernel(function, KERNEL_FLOATS, declines, is_on_by_default=False)


post_forward = Pass(
    formula.post_forward,
    [
        cpu_kernel(_post_forward_kernel, KERNEL_FLOATS),
        _in_mosaic(mosaic.post_forward, mosaic.post_declines),
        for_accelerators(partial(formula.post_forward, products=FUSED)),
    ],
    name="mhc_post",
    tokenwise=True,
)
post_backward = Pass(
    formula.post_backward,
    [
        cpu_kernel(_post_backward_kernel, KERNEL_FLOATS),
        _in_mosaic(mosaic.post_backward, mosaic.post_declines),
        for_accelerators(partial(formula.post_backward, products=FUSED)),
    ],
    name="mhc_post, backward",
    tokenwise=True,
)
pre_forward = Pass(
    formula.pre_forward,
    [
        cpu_kernel(_pre_forward_kernel, KERNEL_FLOATS),
        _in_mosaic(mosaic.pre_forward, mosaic.pre_declines),
        for_accelerators(partial(formula.pre_forward, products=FUSED)),
    ],
    name="mhc_pre",
    tokenwise=True,
    parameters=("gates",),
)
pre_backward = Pass(
    formula.pre_backward,
    [
        cpu_kernel(_pre_backward_kernel, KERNEL_FLOATS),
        _in_mosaic(mosaic.pre_backward, mosaic.pre_declines),
        for_accelerators(partial(formula.pre_backward, products=FUSED)),
    ],
    name="mhc_pre, backward",
)


def _sinkhorn_forward_kernel(
    run: Run, x: jax.Array, eps: jax.Array, *, num_iters: int
) -> jax.Array:
    (y,) = run(
        "sinkhorn_forward",
        inputs={"x": x, "eps": eps},
        results={"y": ShapeDtypeStruct(x.shape, eps.dtype)},
        n=x.shape[-1],
        num_iters=num_iters,
    )
    return y


def _sinkhorn_backward_kernel(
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


sinkhorn_forward = Pass(
    sinkhorn_formula.sinkhorn_forward,
    [
        cpu_kernel(_sinkhorn_forward_kernel, KERNEL_FLOATS, least_size=2**7),
        _unrolled(sinkhorn_formula.sinkhorn_forward),
    ],
    name="mhc_sinkhorn",
    tokenwise=True,
    parameters=("eps",),
)
sinkhorn_backward = Pass(
    sinkhorn_formula.sinkhorn_backward,
    [
        cpu_kernel(_sinkhorn_backward_kernel, KERNEL_FLOATS),
        _unrolled(sinkhorn_formula.sinkhorn_backward),
    ],
    name="mhc_sinkhorn, backward",
    tokenwise=True,
    parameters=("eps",),
)
