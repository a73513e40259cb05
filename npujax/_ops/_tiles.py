"""A loop over cache-sized tiles of tokens, for the CPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._ops._sharding import is_local

_Result = TypeVar("_Result")

# Values of the largest array in one tile. Time is flat from half of this to twice it.
_TILE_VALUES = 2**18


def map_token_tiles(
    f: Callable[..., _Result],
    token_axes: int,
    wide: np.dtype,
    arrays: Sequence[jax.Array],
    *shared: jax.Array,
    least: int = 1,
    summed: bool = False,
) -> _Result:
    """`f(*arrays, *shared)`, widening one tile of `least` tokens or more at a time, if that helps.

    The first `token_axes` axes of `arrays` count tokens, which `f` keeps apart. So do those of its
    results, unless they are `summed` over the tokens, and then `f` is linear in its last array.
    """
    if arrays[0].dtype == wide or not all(map(_can_loop_over, arrays)):
        return f(*arrays, *shared)
    lead = arrays[0].shape[:token_axes]
    tokens = math.prod(lead)
    per_token = max(math.prod(a.shape[token_axes:]) for a in arrays)
    size = max(least, _TILE_VALUES // max(1, per_token))
    if tokens <= size:
        return f(*arrays, *shared)

    @jax.custom_jvp
    def tiled(arrays: Sequence[jax.Array], shared: Sequence[jax.Array]) -> _Result:
        flat = [lax.collapse(a, 0, token_axes) for a in arrays]

        def one(i: jax.Array, results: _Result) -> _Result:
            # Without this barrier XLA hoists the widening of bfloat16 out of the loop.
            i, whole = lax.optimization_barrier((i, flat))
            # The last tile ends at the last token, so it may overlap the one before.
            start = jnp.minimum(i * size, tokens - size)
            tile = [lax.dynamic_slice_in_dim(a, start, size).astype(wide) for a in whole]
            put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            if summed:
                token = start + lax.broadcasted_iota(start.dtype, tile[-1].shape, 0)
                tile[-1] = jnp.where(token >= i * size, tile[-1], 0)
            part = f(*lax.optimization_barrier(tile), *shared)
            return jax.tree.map(jnp.add if summed else put, results, part)

        # Only the types of this call are used. Unlike bare shapes they carry `shard_map`'s axes.
        empty = jax.tree.map(jnp.zeros_like, f(*flat, *shared))
        results = lax.fori_loop(0, -(-tokens // size), one, empty)
        if summed:
            return results
        return jax.tree.map(lambda r: r.reshape(*lead, *r.shape[1:]), results)

    # The loop's own transpose would write a whole array for each tile.
    @tiled.defjvp
    def untiled(primals: Any, tangents: Any) -> Any:
        tangent = jax.jvp(lambda arrays, shared: f(*arrays, *shared), primals, tangents)[1]
        return tiled(*primals), tangent

    return tiled(arrays, shared)


def _can_loop_over(array: jax.Array) -> bool:
    """A loop over sharded tokens would gather them."""
    return is_local(array) and _checks.is_static(*array.shape)
