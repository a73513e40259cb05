"""The norm of a whole tree of gradients, for clipping."""

import math
from collections.abc import Hashable, Iterable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Scalar
from npujax._ops._sharding import is_local, varying


@partial(jax.jit, static_argnames="axes")
def norm_over_limit(grads: list[jax.Array], limit: Scalar, axes: tuple[Hashable, ...]) -> jax.Array:
    """The joint 2-norm of `grads`, summed over the mesh `axes` too, divided by `limit`."""
    wide = _checks.wide_dtype(*grads)
    info = np.finfo(wide)

    def squares(scale: float, groups: Iterable[list[jax.Array]]) -> jax.Array:
        total = jnp.zeros((), wide)
        for group in groups:
            part = jnp.sum(reduce(jnp.add, (jnp.square(g.astype(wide) * scale) for g in group)))
            total += part / _copies(part, axes) if axes else part
        return lax.psum(total, axes) if axes else total

    # Squares overflow long before the norm does (at 2e19 in float32). Then the sum is taken again
    # of values shrunk by a power of two. Always taking both would be 2 to 5 times slower.
    shrink = 2.0 ** (-5 * info.maxexp // 8)
    total = squares(1.0, ([g] for g in grads))
    overflowed = jnp.isinf(total)
    total = lax.cond(overflowed, lambda: squares(shrink, _by_shape(grads)), lambda: total)
    # At exactly 0 the root has no derivative, and nothing is clipped.
    root = jnp.sqrt(jnp.maximum(total, info.tiny)).astype(float)
    ratio = root / jnp.where(overflowed, limit * shrink, limit)
    # Finite gradients get a finite ratio, with a reciprocal that is not flushed to zero.
    return jnp.where(jnp.isinf(root), ratio, jnp.minimum(ratio, 1 / float(info.tiny)))


def _by_shape(grads: list[jax.Array]) -> Iterable[list[jax.Array]]:
    """One reduction for each shape compiles in a fraction of the time of one for each leaf."""
    groups: dict[Hashable, list[jax.Array]] = {}
    for i, g in enumerate(grads):
        groups.setdefault((g.shape, varying(g)) if is_local(g) else i, []).append(g)
    return groups.values()


def _copies(value: jax.Array, axes: tuple[Hashable, ...]) -> int:
    """How many devices along `axes` hold this same value, as far as `shard_map` tracks it."""
    try:
        shared = [axis for axis in axes if varying(lax.axis_index(axis)) - varying(value)]
    except NameError:
        raise ValueError(
            f"axis_name must name axes of a shard_map around the call, got {axes}"
        ) from None
    return math.prod(map(lax.axis_size, shared))
