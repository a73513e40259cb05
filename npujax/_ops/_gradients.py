"""The last step of every hand-written backward rule."""

import jax

from npujax._ops._sharding import aligned


def gradient_of(primal: jax.Array, wide: jax.Array) -> jax.Array:
    """Sums `wide` over every axis along which `primal` is shared, then rounds it once.

    Those are the leading axes that `primal` lacks and, inside `shard_map`, the mesh axes over
    which it does not vary. Transposing a broadcast addition finds both.
    """

    def spread(p: jax.Array) -> jax.Array:
        return wide + aligned(p.astype(wide.dtype), wide)

    return jax.vjp(spread, primal)[1](wide)[0]
