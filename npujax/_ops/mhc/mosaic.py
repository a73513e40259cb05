"""The passes on an NVIDIA GPU, made of `mosaic_kernels.py`'s kernels and XLA's matrix products.

Each function imports the kernels itself, since Pallas is slow to import and they need a recent JAX.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from npujax._dispatch import gpu
from npujax._ops.mhc import formula
from npujax._ops.mhc.formula import Gates, PreResults, PreSaved
from npujax._ops.mhc.formula_for_accelerators import FUSED

_THREADS, _MOST_STREAMS = 128, 8


def _declines_streams(x: jax.Array) -> str | None:
    n, width = x.shape[-2:]
    if jax.__version_info__ < (0, 11, 2):
        return "needs JAX 0.11.2 or later"
    if (gpu.compute_capability() or 0) < gpu.HOPPER:
        return "needs a Hopper card or a later one"
    if width % _THREADS != 0:
        return f"takes only a width that is a multiple of {_THREADS}"
    if n > _MOST_STREAMS:
        return f"has registers for at most {_MOST_STREAMS} streams"
    if x.size >= 2**31:
        return "takes fewer than 2^31 values"
    return None


def post_declines(*arrays: Any) -> str | None:
    """For either pass."""
    x, h_res, _, _ = arrays[-4:]
    return "is not needed without h_res" if h_res is None else _declines_streams(x)


def pre_declines(x: jax.Array, *others: Any, **options: Any) -> str | None:
    """For either pass."""
    return _declines_streams(x)


def post_forward(x: jax.Array, h_res: jax.Array, h_out: jax.Array, h_post: jax.Array) -> jax.Array:
    from npujax._ops.mhc import mosaic_kernels

    y = mosaic_kernels.post_forward(*_flattened(x, (x, h_res, h_out, h_post)))
    return _unflattened(x, y)


def post_backward(
    grad: jax.Array, x: jax.Array, h_res: jax.Array, h_out: jax.Array, h_post: jax.Array
) -> tuple[jax.Array, ...]:
    from npujax._ops.mhc import mosaic_kernels

    gradients = mosaic_kernels.post_backward(*_flattened(x, (grad, x, h_res, h_out, h_post)))
    return _unflattened(x, tuple(gradients))


def pre_forward(x: jax.Array, gates: Gates, *, groups: int) -> PreResults:
    from npujax._ops.mhc import mosaic_kernels

    streams, n = _flattened(x, x), x.shape[-2]
    h_mix = formula.project(streams, gates.weight, FUSED)
    scaled_mix = gates.scale[None, :n] * h_mix[:, :n]
    epsilons = jnp.stack([gates.norm_eps, gates.hc_eps])
    h_in, inv_rms = mosaic_kernels.collapse(streams, scaled_mix, gates.bias[:n], epsilons)
    h_pre, h_post, h_res = formula.coefficients(gates, h_mix, inv_rms, groups)
    return _unflattened(x, PreResults(h_in, h_post, h_res, inv_rms, h_mix, h_pre))


def pre_backward(
    x: jax.Array, gates: Gates, saved: PreSaved, grads: PreResults, dx_added: jax.Array | None
) -> tuple[jax.Array, Gates]:
    from npujax._ops.mhc import mosaic_kernels

    streams, saved, grads, dx_added = _flattened(x, (x, saved, grads, dx_added))
    dh_pre = mosaic_kernels.gate_gradient(streams, grads.h_in)
    terms = formula.token_terms(streams, gates, saved, grads, dh_pre)
    dx = mosaic_kernels.stream_gradient(
        streams, gates.weight, terms.dh_mix, saved.h_pre, grads.h_in, terms.x_factor, dx_added
    )
    return _unflattened(x, dx), formula.gate_gradients(streams, gates, terms, FUSED)


def _flattened(x: jax.Array, arrays: Any) -> Any:
    """With one axis in the place of the tokens' axes of the streams `x`."""
    token_shape = x.shape[:-2]
    tokens, axes = math.prod(token_shape), len(token_shape)
    return jax.tree.map(lambda array: array.reshape(tokens, *array.shape[axes:]), arrays)


def _unflattened(x: jax.Array, arrays: Any) -> Any:
    return jax.tree.map(lambda array: array.reshape((*x.shape[:-2], *array.shape[1:])), arrays)
