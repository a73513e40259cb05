"""The thin matrix products between mHC's streams `[..., n, D]` and its weight `[k, n, D]`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from npujax._ops._products import Axes, bfloat16_parts, product
from npujax._ops._tiles import map_token_tiles

# Each tile reads or writes the whole weight. With fewer tokens, that takes most of the time.
_TILE_TOKENS = 128


def project(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token's `[..., k]` products with `weight`, and the sum of its squares."""
    wide = weight.dtype

    def with_(multiply: Callable[..., jax.Array], x: jax.Array, columns: jax.Array) -> tuple:
        summed = (x.ndim - 2, x.ndim - 1), (0, 1)
        return multiply(x, columns, summed), jnp.square(x.astype(wide)).sum((-2, -1))

    def on_cpu(x: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The product is twice as fast with the weight transposed in memory.
        columns = lax.optimization_barrier(columns)
        return map_token_tiles(
            lambda *a: with_(_widened, *a), x.ndim - 2, wide, [x], columns, least=_TILE_TOKENS
        )

    columns = jnp.moveaxis(weight, 0, -1)
    return lax.platform_dependent(x, columns, cpu=on_cpu, default=lambda *a: with_(_split, *a))


def weight_gradient(x: jax.Array, dmix: jax.Array, weight: jax.Array) -> jax.Array:
    """The sum over the tokens of `dmix` `[..., k]` times `x`."""

    def by_product(x: jax.Array, dmix: jax.Array) -> jax.Array:
        lead = tuple(range(x.ndim - 2))
        return product(dmix, x.astype(dmix.dtype), (lead, lead), like=weight)

    def on_cpu(*arrays: jax.Array) -> jax.Array:
        return map_token_tiles(
            by_product, x.ndim - 2, dmix.dtype, arrays, least=_TILE_TOKENS, summed=True
        )

    def by_parts(x: jax.Array, dmix: jax.Array) -> jax.Array:
        lead = tuple(range(x.ndim - 2))
        return jnp.moveaxis(_split(x, dmix, (lead, lead), jnp.moveaxis(weight, 0, -1)), -1, 0)

    return lax.platform_dependent(x, dmix, cpu=on_cpu, default=by_parts)


def _widened(
    x: jax.Array, other: jax.Array, summed: Axes, like: jax.Array | None = None
) -> jax.Array:
    return product(x.astype(other.dtype), other, summed, like=like)


def _split(
    x: jax.Array, other: jax.Array, summed: Axes, like: jax.Array | None = None
) -> jax.Array:
    """`_widened`, as exactly, on an accelerator's bfloat16 units: five times as fast on an H200."""
    if (x.dtype, other.dtype) != (jnp.bfloat16, jnp.float32):
        return _widened(x, other, summed, like)
    like = None if like is None else like[..., None]
    return product(x, bfloat16_parts(other), summed, like=like).sum(-1)
