"""The norm of a whole tree of gradients, for clipping."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Scalar


@partial(jax.jit, static_argnames="axis_name")
def norm_over_limit(grads: list[jax.Array], limit: Scalar, axis_name: Hashable | None) -> jax.Array:
    """The joint 2-norm of `grads`, summed over `axis_name` too, divided by `limit`."""
    wide = _checks.wide_dtype(*grads)
    info = np.finfo(wide)

    def squares(scale: float) -> jax.Array:
        parts = (jnp.sum(jnp.square(g.astype(wide) * scale)) for g in grads)
        total = sum(parts, jnp.zeros((), wide))
        return total if axis_name is None else lax.psum(total, axis_name)

    # Squares overflow long before the norm does (at 2e19 in float32). Then the sum is taken again
    # of values shrunk by a power of two. Always taking both would be 2 to 5 times slower.
    shrink = 2.0 ** (-5 * info.maxexp // 8)
    total = squares(1.0)
    overflowed = jnp.isinf(total)
    total = lax.cond(overflowed, lambda: squares(shrink), lambda: total)
    # At exactly 0 the root has no derivative, and nothing is clipped.
    root = jnp.sqrt(jnp.maximum(total, info.tiny)).astype(float)
    ratio = root / jnp.where(overflowed, limit * shrink, limit)
    # Finite gradients get a finite ratio, with a reciprocal that is not flushed to zero.
    return jnp.where(jnp.isinf(root), ratio, jnp.minimum(ratio, 1 / float(info.tiny)))
