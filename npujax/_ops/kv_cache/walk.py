"""The formula's walk through the pages: a step reads a block of keys for every tile of queries.

A tile's queries are of one sequence, so they share what is read. In the products `t` is a tile, `q`
one of its queries, `k` a key, `h` a key head, `g` one of the query heads that read it, and `d` a
feature.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.sharding import vary_as
from npujax._core.soft_cap import capped
from npujax._core.tiles import Tiles
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import Pattern
from npujax._ops.kv_cache.int8_pages import read_widened
from npujax._ops.kv_cache.seen import room_of, seen_keys
from npujax._ops.kv_cache.slots import slots_of

_TALLEST_TILE = 256
_FEWEST_KEYS, _MOST_KEYS = 16, 256  # In a block.
_VALUES_IN_A_STEP = 2**23  # Of keys and values, unless even the fewest keys have more.


class Block(NamedTuple):
    """A key that no query of its tile sees is zeros, since its page may hold NaN."""

    slots: jax.Array  # `[t, k]`, and -1 for such a key, or for one whose page the cache lacks.
    is_seen: jax.Array  # `[t, 1, q, 1, k]`
    keys: jax.Array  # `[t, k, h, d]`
    values: jax.Array

    def logits(self, queries: jax.Array, scale: jax.Array, soft_cap: float | None) -> jax.Array:
        """`[t, h, q, g, k]`: -inf where a key is hidden, and NaN where its page is missing."""
        scores = capped(scale * with_keys(queries, self.keys), soft_cap)
        is_missing = (self.slots < 0)[:, None, None, None, :]
        return jnp.where(self.is_seen, scores + jnp.where(is_missing, jnp.nan, 0), -jnp.inf)


def with_keys(per_query: jax.Array, per_key: jax.Array) -> jax.Array:
    return jnp.einsum("thqgd,tkhd->thqgk", per_query, per_key, precision="highest")


def over_keys(weights: jax.Array, per_key: jax.Array) -> jax.Array:
    return jnp.einsum("thqgk,tkhd->thqgd", weights, per_key, precision="highest")


class Walk:
    """There must be a query and a sequence.

    With `stops_early` it ends at the longest length. Otherwise it takes as many steps as the table
    has room for, and reverse mode can differentiate it.
    """

    def __init__(self, inputs: Inputs, table: jax.Array, pattern: Pattern, stops_early: bool):
        self._inputs, self._table, self._stops_early = inputs, table, stops_early
        self.seen = seen = seen_keys(inputs, table, pattern)
        self._tiles = None  # Then each query is a tile.
        self._sequence = seen.sequence
        if pattern.query_lengths is not None:
            self._tiles = Tiles(pattern.query_lengths, inputs.query.shape[0], _TALLEST_TILE)
            self._sequence = self._tiles.group
        self._begin, self._end = self._in_tiles(seen.begin), self._in_tiles(seen.end)
        sees_a_key = self._begin < self._end
        self._last = jnp.where(sees_a_key, self._end, 0).max(1)
        self._first = jnp.where(sees_a_key, self._begin, self._last[:, None]).min(1)

    def _in_tiles(self, array: jax.Array) -> jax.Array:
        return array[:, None] if self._tiles is None else self._tiles.split(array)

    def _where_seeing(self, array: jax.Array, otherwise: float) -> jax.Array:
        sees_a_key = jnp.expand_dims(self.seen.begin < self.seen.end, range(1, array.ndim))
        return jnp.where(sees_a_key, array, otherwise)

    def split(self, array: jax.Array) -> jax.Array:
        """`[T, N, ...]` as `[t, h, q, g, ...]`, widened, and zero for a query that sees no key."""
        tiled = self._in_tiles(self._where_seeing(array, 0)).astype(self._inputs.scale.dtype)
        key_heads = self._inputs.key.shape[2]
        heads = key_heads, array.shape[1] // key_heads
        return tiled.reshape(*tiled.shape[:2], *heads, *tiled.shape[3:]).swapaxes(1, 2)

    def join(self, tiled: jax.Array, otherwise: float = 0) -> jax.Array:
        """The reverse of `split`. A query that sees no key gets `otherwise`."""
        by_query = lax.collapse(tiled.swapaxes(1, 2), 2, 4)
        array = by_query[:, 0] if self._tiles is None else self._tiles.join(by_query)
        return self._where_seeing(array, otherwise)

    def through(self, step: Callable[[Block, Any], Any], state: Any) -> Any:
        """Passes `state` through `step(block, state)` for each block."""
        size = self._block_size()
        state = jax.tree.map(lambda array: vary_as(array, self._inputs.query), state)

        def advance(number: jax.Array, state: Any) -> Any:
            return step(self._block(number * size, size), state)

        if self._stops_early:
            longest = (self._last - self._first).max()
            return lax.fori_loop(0, (longest + size - 1) // size, advance, state)
        steps = (room_of(self._inputs, self._table) + size - 1) // size
        body = jax.checkpoint(lambda state, number: (advance(number, state), None))
        return lax.scan(body, state, jnp.arange(steps, dtype=jnp.int32))[0]

    def _block_size(self) -> int:
        _, _, key_heads, width = self._inputs.key.shape
        values_for_a_key = self._first.shape[0] * key_heads * (width + self._inputs.value.shape[3])
        room = room_of(self._inputs, self._table)
        if not checks.is_static(values_for_a_key, room):
            return _FEWEST_KEYS
        affordable = max(_VALUES_IN_A_STEP // max(values_for_a_key, 1), _FEWEST_KEYS)
        return min(affordable, _MOST_KEYS, max(room, 1))

    def _block(self, offset: jax.Array, size: int) -> Block:
        position = (self._first + offset)[:, None] + jnp.arange(size, dtype=jnp.int32)[None, :]
        begin, end = self._begin[:, :, None], self._end[:, :, None]
        is_seen = (begin <= position[:, None, :]) & (position[:, None, :] < end)
        slots = slots_of(self._inputs.key, self._table, self._sequence[:, None], position)
        slots = jnp.where(is_seen.any(1), slots, -1)
        # Otherwise XLA moves the pages' conversion to bits out of the loop, and so copies them all.
        slots, *caches = lax.optimization_barrier((slots, self._inputs.key, self._inputs.value))
        keys, values = (read_widened(c, slots, self._inputs.scale.dtype) for c in caches)
        return Block(slots, is_seen[:, None, :, None, :], keys, values)
