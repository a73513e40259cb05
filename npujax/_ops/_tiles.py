"""A loop over cache-sized tiles of tokens, for the CPU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks

_Result = TypeVar("_Result")

# Values of the largest array in one tile. Time is flat from half of this to twice it.
_TILE_VALUES = 2**18


def map_token_tiles(
    f: Callable[..., _Result], token_axes: int, wide: np.dtype, *arrays: jax.Array
) -> _Result:
    """`f(*arrays)`, with one tile of tokens at a time widened to `wide`, where that is possible.

    The first `token_axes` axes of every array and result count tokens, which `f` keeps apart.
    """
    if not all(map(_can_loop_over, arrays)):
        return f(*arrays)
    lead = arrays[0].shape[:token_axes]
    tokens = math.prod(lead)
    per_token = max(math.prod(a.shape[token_axes:]) for a in arrays)
    size = max(1, _TILE_VALUES // max(1, per_token))
    if tokens <= size:
        return f(*arrays)

    @jax.custom_jvp
    def tiled(*arrays: jax.Array) -> _Result:
        flat = [lax.collapse(a, 0, token_axes) for a in arrays]

        def one(i: jax.Array, results: _Result) -> _Result:
            # Without this barrier XLA hoists the widening of bfloat16 out of the loop.
            i, whole = lax.optimization_barrier((i, flat))
            # The last tile ends at the last token, so it may overlap the one before.
            start = jnp.minimum(i * size, tokens - size)
            tile = [lax.dynamic_slice_in_dim(a, start, size).astype(wide) for a in whole]
            put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, results, f(*lax.optimization_barrier(tile)))

        # Only the types of this call are used. Unlike bare shapes they carry `shard_map`'s axes.
        empty = jax.tree.map(jnp.zeros_like, f(*flat))
        results = lax.fori_loop(0, -(-tokens // size), one, empty)
        return jax.tree.map(lambda r: r.reshape(*lead, *r.shape[1:]), results)

    # The loop's own transpose would write a whole array for each tile.
    @tiled.defjvp
    def untiled(primals: Any, tangents: Any) -> Any:
        return jax.jvp(f, primals, tangents)

    return tiled(*arrays)


def _can_loop_over(array: jax.Array) -> bool:
    """A loop over sharded tokens gathers them, and a tracer does not show automatic sharding."""
    mesh = jax.typeof(array).sharding.mesh
    local = mesh.are_all_axes_manual or (jax.device_count() == 1 and not mesh.explicit_axes)
    return local and _checks.is_static(*array.shape)
