"""The two passes over residual streams that the mHC operators share: mixing, and inner products."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._ops._tiles import map_token_tiles


def unrolls(n: int) -> bool:
    """Past 16 streams a sum over them is not written out, so that compile time stays bounded."""
    return _checks.is_static(n) and 0 < n <= 16


def mix(weights: jax.Array, streams: jax.Array) -> jax.Array:
    """`[..., i, j]` and `[..., i, D]` to `[..., j, D]`, in the dtype of `weights`."""
    n, wide = streams.shape[-2], weights.dtype
    if not unrolls(n):
        return jnp.einsum("...ij,...id->...jd", weights, streams.astype(wide), precision="highest")

    # Either form is one elementwise pass with no wide copy of the streams, and several times faster
    # than the `einsum`. The CPU's sum is slow, and a GPU would copy the unrolled form's slices.
    def summed() -> jax.Array:
        return jnp.sum(weights[..., None] * streams[..., None, :].astype(wide), axis=-3)

    def unrolled() -> jax.Array:
        terms = [weights[..., i, :, None] * streams[..., i, None, :].astype(wide) for i in range(n)]
        return sum(terms[1:], terms[0])

    return lax.platform_dependent(cpu=unrolled, default=summed)


def inner_products(wide: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """For `[..., j, D]` streams and each other `[..., i, D]`, the `[..., i, j]` sums over D."""

    def by_dots(streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
        b = streams.astype(wide)
        return [
            jnp.einsum("...id,...jd->...ij", a.astype(wide), b, precision="highest") for a in others
        ]

    # A GPU fuses these sums with a `mix` into one pass over the streams. It would copy slices of
    # an input, so the products are sliced instead.
    def by_sums(streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
        products = [
            a[..., None, :].astype(wide) * streams[..., None, :, :].astype(wide) for a in others
        ]
        rows = [[part.sum(-1) for part in jnp.unstack(p, axis=-3)] for p in products]
        # Without the barrier one sum joins the stack instead, and reads the streams again.
        return [jnp.stack(parts, axis=-2) for parts in lax.optimization_barrier(rows)]

    # The CPU's dot needs widened operands. Widening a tile at a time keeps them in the cache,
    # which halves the time and takes the temporaries from twice the inputs to a fiftieth.
    def by_tiles(*arrays: jax.Array) -> list[jax.Array]:
        return map_token_tiles(by_dots, streams.ndim - 2, wide, arrays)

    if not unrolls(streams.shape[-2]):
        return by_dots(streams, *others)
    return lax.platform_dependent(streams, *others, cpu=by_tiles, default=by_sums)
