"""The thin matrix products between mHC's streams `[..., n, D]` and its weight `[k, n, D]`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from npujax._ops._products import Axes, bfloat16_parts, product
from npujax._ops._sharding import is_local, spec_of
from npujax._ops._tiles import map_token_tiles

_Pair = tuple[jax.Array, jax.Array]

# Each tile reads or writes the whole weight. With fewer tokens, that takes most of the time.
_TILE_TOKENS = 128


def project(x: jax.Array, weight: jax.Array) -> _Pair:
    """Each token's `[..., k]` products with `weight`, and the sum of its squares."""
    wide = weight.dtype

    def by(multiply: Callable[..., jax.Array], x: jax.Array, columns: jax.Array) -> _Pair:
        lead = x.ndim - columns.ndim + 1
        summed = tuple(range(lead, x.ndim)), tuple(range(columns.ndim - 1))
        squares = jnp.square(x.astype(wide)).sum(summed[0])
        return multiply(x, columns, summed, spec_of(x)[:lead]), squares

    def on_cpu(x: jax.Array, columns: jax.Array) -> _Pair:
        lead = x.ndim - 2
        if is_local(x):  # Otherwise JAX 0.10 widens each tile twice, once for each shape.
            x, columns = lax.collapse(x, lead), lax.collapse(columns, 0, 2)
        # The product is twice as fast with the weight transposed in memory.
        columns = lax.optimization_barrier(columns)
        return map_token_tiles(partial(by, _widened), lead, wide, [x], columns, least=_TILE_TOKENS)

    columns = jnp.moveaxis(weight, 0, -1)
    return lax.platform_dependent(x, columns, cpu=on_cpu, default=partial(by, _split))


def weight_gradient(x: jax.Array, dmix: jax.Array) -> jax.Array:
    """The sum over the tokens of `dmix` `[..., k]` times `x`."""
    spec = spec_of(x)[-2:]

    def widened(x: jax.Array, dmix: jax.Array) -> jax.Array:
        lead = tuple(range(x.ndim - 2))
        return product(dmix, x.astype(dmix.dtype), (lead, lead), spec=(None, *spec))

    def on_cpu(*arrays: jax.Array) -> jax.Array:
        lead = x.ndim - 2
        return map_token_tiles(widened, lead, dmix.dtype, arrays, least=_TILE_TOKENS, summed=True)

    def split(x: jax.Array, dmix: jax.Array) -> jax.Array:
        lead = tuple(range(x.ndim - 2))
        return jnp.moveaxis(_split(x, dmix, (lead, lead), spec), -1, 0)

    return lax.platform_dependent(x, dmix, cpu=on_cpu, default=split)


def _widened(x: jax.Array, other: jax.Array, summed: Axes, spec: tuple) -> jax.Array:
    return product(x.astype(other.dtype), other, summed, spec=spec)


def _split(x: jax.Array, other: jax.Array, summed: Axes, spec: tuple) -> jax.Array:
    """`_widened`, as exactly, on an accelerator's bfloat16 units: five times as fast on an H200."""
    if (x.dtype, other.dtype) != (jnp.bfloat16, jnp.float32):
        return _widened(x, other, summed, spec)
    return product(x, bfloat16_parts(other), summed, spec=spec).sum(-1)
