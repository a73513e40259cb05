"""The norm of a whole tree of gradients, for clipping."""

import math
from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._core.checks import Scalar
from npujax._core.sharding import varying_axes
from npujax._ops.adam.passes import sum_of_squares

_Axes = tuple[Hashable, ...]


def require_whole(grads: list[jax.Array]) -> None:
    """Refuses gradients of which each device has its own, since their norms would differ too."""
    varying = {axis for grad in grads if checks.is_traced(grad) for axis in varying_axes(grad)}
    axes = tuple(sorted(varying, key=str))
    if axes:
        raise ValueError(
            f"the gradients vary over the mesh axes {axes} of a shard_map, so clipping needs"
            f" axis_name: pass axis_name={axes} for the norm of all the devices' gradients,"
            " or axis_name=() to clip each device's by their own norm"
        )


@partial(jax.jit, static_argnames="axes")
def norm_over_limit(grads: list[jax.Array], limit: Scalar, axes: _Axes) -> jax.Array:
    """The joint 2-norm of `grads`, summed over the mesh `axes` too, divided by `limit`."""
    dtype = checks.compute_dtype(*grads)
    info = np.finfo(dtype)
    total = _squares(dtype.type(1), grads, axes)
    # Squares overflow long before the norm does (at 2e19 in float32). Only then is the sum taken
    # again, of values shrunk by a power of two.
    shrink = 2.0 ** (-5 * info.maxexp // 8)
    overflowed = jnp.isinf(total)
    total = lax.cond(overflowed, lambda: _squares(dtype.type(shrink), grads, axes), lambda: total)
    # At exactly 0 the root has no derivative, and nothing is clipped.
    root = jnp.sqrt(jnp.maximum(total, info.tiny)).astype(float)
    ratio = root / jnp.where(overflowed, limit * shrink, limit)
    # Finite gradients get a finite ratio, with a reciprocal that is not flushed to zero.
    return jnp.where(jnp.isinf(root), ratio, jnp.minimum(ratio, 1 / float(info.tiny)))


@partial(jax.jit, static_argnames="axes")
def _squares(scale: jax.Array, grads: list[jax.Array], axes: _Axes) -> jax.Array:
    # A gradient that several devices hold must count once, so they are grouped by who holds them.
    groups: dict[frozenset, list[jax.Array]] = {}
    for grad in grads:
        if grad.size != 0:
            groups.setdefault(varying_axes(grad), []).append(grad)
    total = jnp.zeros_like(scale)
    for group in groups.values():
        part = sum_of_squares(scale, group)
        total += part / _copies(part, axes)
    return lax.psum(total, axes) if axes else total


def _copies(value: jax.Array, axes: _Axes) -> int:
    """How many devices along `axes` hold this same value, as far as `shard_map` tracks it."""
    try:
        shared = [a for a in axes if varying_axes(lax.axis_index(a)) - varying_axes(value)]
    except NameError:
        raise ValueError(
            f"axis_name must name axes of a shard_map around the call, got {axes}"
        ) from None
    return math.prod(map(lax.axis_size, shared))
