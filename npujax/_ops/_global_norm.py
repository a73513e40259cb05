"""The norm of a whole tree of gradients, for clipping."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Scalar


def norm_over_limit(grads: list[jax.Array], limit: Scalar, axis_name: Hashable | None) -> jax.Array:
    """The joint 2-norm of `grads`, summed over `axis_name` too, divided by `limit`."""
    wide = _checks.wide_dtype(*grads)
    # Squares overflow long before the norm does (at 2e19 in float32), so a second sum is taken of
    # values shrunk by a power of two, and used if the first is infinite.
    shrink = 2.0 ** (-5 * np.finfo(wide).maxexp // 8)
    sums = sum((_sums_of_squares(g, wide.type(shrink)) for g in grads), jnp.zeros(2, wide))
    if axis_name is not None:
        sums = lax.psum(sums, axis_name)
    overflowed = jnp.isinf(sums[0])
    # At exactly 0 the root has no derivative, and nothing is clipped.
    root = jnp.sqrt(jnp.maximum(jnp.where(overflowed, sums[1], sums[0]), np.finfo(wide).tiny))
    ratio = root.astype(float) / jnp.where(overflowed, limit * shrink, limit)
    # Finite gradients get a finite ratio, with a reciprocal that is not flushed to zero.
    return jnp.where(jnp.isinf(root), ratio, jnp.minimum(ratio, 1 / float(np.finfo(wide).tiny)))


@jax.jit
def _sums_of_squares(grad: jax.Array, shrink: jax.Array) -> jax.Array:
    g = grad.astype(shrink.dtype)
    return jnp.stack([jnp.sum(jnp.square(g)), jnp.sum(jnp.square(g * shrink))])
