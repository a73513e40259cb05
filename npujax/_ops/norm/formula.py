"""RMSNorm's passes in plain JAX. They compute in `gamma`'s dtype, which is already wide."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.sharding import broadcast_param_like, gradient_of


class Results(NamedTuple):
    y: jax.Array
    rstd: jax.Array
    total: jax.Array | None  # `x + residual`, if there is a residual.


class Gradients(NamedTuple):
    dx: jax.Array
    dwide_residual: jax.Array | None  # Only for a residual that is wider than `x`: the same, wide.
    dgamma: jax.Array
    depsilon: jax.Array  # Each row's term of it.


def _normalized_axes(gamma: jax.Array) -> tuple[int, ...]:
    return tuple(range(-gamma.ndim, 0))


def rms_norm_forward(
    x: jax.Array, residual: jax.Array | None, gamma: jax.Array, epsilon: jax.Array
) -> Results:
    wide, total = x.astype(gamma.dtype), None
    if residual is not None:
        # XLA would drop a cast to 16 bits and back, and normalize the unrounded sum.
        wide = _rounded(wide + residual.astype(gamma.dtype), residual.dtype)
        total = wide.astype(residual.dtype)
    rstd = lax.rsqrt(jnp.mean(wide * wide, _normalized_axes(gamma), keepdims=True) + epsilon)
    y = wide * rstd * broadcast_param_like(gamma, wide)
    return Results(y.astype(x.dtype), rstd, total)


def _rounded(wide: jax.Array, dtype: jnp.dtype) -> jax.Array:
    info = jnp.finfo(dtype)
    # `reduce_precision` has no subnormals, and a sum of two that is one needs no rounding.
    rounded = lax.reduce_precision(wide, info.nexp, info.nmant)
    return jnp.where(jnp.abs(wide) < float(info.tiny), wide, rounded)


def rms_norm_backward(x: jax.Array, gamma: jax.Array, rstd: jax.Array, grads: Results) -> Gradients:
    """`x` is what was normalized, and so has the dtype of any residual."""
    normalized = x.astype(gamma.dtype) * rstd
    dy = grads.y.astype(gamma.dtype)
    dnormalized = dy * broadcast_param_like(gamma, dy)
    # The gradient of log(rstd), through `y` and directly.
    dlog_rstd = jnp.sum(dnormalized * normalized, _normalized_axes(gamma), keepdims=True)
    dlog_rstd += grads.rstd * rstd
    dx = rstd * (dnormalized - normalized * (dlog_rstd / jnp.asarray(gamma.size, gamma.dtype)))
    if grads.total is not None:
        dx += grads.total.astype(gamma.dtype)
    return Gradients(
        dx=dx.astype(grads.y.dtype),
        dwide_residual=None if x.dtype == grads.y.dtype else dx.astype(x.dtype),
        dgamma=gradient_of(gamma, dy * normalized),
        depsilon=-0.5 * rstd * rstd * dlog_rstd,
    )
