"""The indexer, and the keys that its indices show, for `[B, S, ...]` arrays in plain JAX.

`counts` is each sequence's numbers of queries and of keys, as two `[B]` arrays, or None if they
fill their arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.sharding import vary_as


def _is_seen(key: jax.Array, queries: Any, keys: Any, counts: Any, is_causal: bool) -> jax.Array:
    """Whether each query may see the keys with these numbers, which are `[B, Sq, ...]`."""
    if counts is not None:
        queries, keys = (count[:, None, None] for count in counts)
    row = lax.broadcasted_iota(jnp.int32, key.shape, 1)
    is_seen = (row < queries) & (key >= 0) & (key < keys)
    return is_seen & (key <= row + keys - queries) if is_causal else is_seen


def index_top_k(
    query: jax.Array, key: jax.Array, weights: jax.Array, counts: Any, *, k: int, is_causal: bool
) -> tuple[jax.Array, jax.Array]:
    wide = checks.compute_dtype(query, weights)
    (batch, queries, _, _), keys = query.shape, key.shape[1]
    wide_key = key[:, :, 0].astype(wide)

    @jax.checkpoint  # So that only one head's products are ever in memory.
    def add_head(scores: jax.Array, head: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        own_query, own_weights = (array.astype(wide) for array in head)
        products = jnp.einsum("bqd,bkd->bqk", own_query, wide_key, precision="highest")
        return scores + own_weights[..., None] * jax.nn.relu(products), None

    zeros = vary_as(jnp.zeros((batch, queries, keys), wide), query)
    scores, _ = lax.scan(add_head, zeros, (jnp.moveaxis(query, 2, 0), jnp.moveaxis(weights, 2, 0)))

    # With `k` more keys that nobody sees, there are always enough to choose from.
    scores = jnp.pad(scores, ((0, 0), (0, 0), (0, k)))
    numbers = lax.broadcasted_iota(jnp.int32, scores.shape, 2)
    is_hidden = ~_is_seen(numbers, queries, keys, counts, is_causal)
    by_rank = is_hidden, -lax.stop_gradient(scores), numbers
    is_hidden, _, indices = (a[..., :k] for a in lax.sort(by_rank, num_keys=2, is_stable=True))
    best = jnp.take_along_axis(scores, indices, axis=2, mode="promise_in_bounds")
    return jnp.where(is_hidden, -1, indices), jnp.where(is_hidden, -jnp.inf, best)


def times_listed(indices: jax.Array, keys: Any, counts: Any, is_causal: bool) -> jax.Array:
    """`[B, Sq, Sk]`: how often each query lists each key that it may see, before its first -1."""
    is_before_the_end = jnp.cumsum(indices < 0, axis=2, dtype=jnp.int32) == 0
    is_listed = is_before_the_end & _is_seen(indices, indices.shape[1], keys, counts, is_causal)

    def of_a_query(indices: jax.Array, is_listed: jax.Array) -> jax.Array:
        zeros = vary_as(jnp.zeros(keys, jnp.int32), indices)
        return zeros.at[indices].add(is_listed.astype(jnp.int32), mode="drop")

    return jax.vmap(jax.vmap(of_a_query))(indices, is_listed)
