"""The last step of every hand-written backward rule."""

import jax
import jax.numpy as jnp


def gradient_of(primal: jax.Array, wide: jax.Array) -> jax.Array:
    """Sums `wide` over every axis along which `primal` is shared, then rounds it once.

    Those are the leading axes that `primal` lacks and, inside `shard_map`, the mesh axes over
    which it does not vary. Transposing a broadcast addition finds both.
    """

    def spread(p: jax.Array) -> jax.Array:
        return wide + jnp.expand_dims(p.astype(wide.dtype), range(wide.ndim - p.ndim))

    return jax.vjp(spread, primal)[1](wide)[0]
