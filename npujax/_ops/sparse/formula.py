"""The indexer and sparse attention for `[B, S, ...]` arrays, a block of queries at a time.

`counts` is each sequence's numbers of queries and of keys, as two `[B]` arrays, or None if they
fill their arrays.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.alignment import padded_to_multiple
from npujax._core.bits import map_in_floats
from npujax._core.sharding import vary_as
from npujax._dispatch.forms import EVERYWHERE, Form
from npujax._dispatch.passes import Pass
from npujax._ops.attention import core
from npujax._ops.attention.known import Band, Known
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import Pattern, band_array

_VALUES_IN_A_BLOCK = 2**21


def _by_blocks(f: Callable[..., Any], arrays: Any, cost: Any, shared_size: Any) -> Any:
    """`f(*arrays)` for arrays and results of `[B, Sq, ...]`. The backward pass runs it again.

    A query takes memory for `cost` values. Each block's gradient passes over the `shared_size`
    values that `f` reads besides, so a block is never smaller than that.
    """
    batch, queries = arrays[0].shape[:2]
    if not checks.is_static(batch, queries, cost, shared_size):
        return f(*arrays)
    count = -(-batch * queries * cost // max(_VALUES_IN_A_BLOCK, shared_size))
    if min(count, queries) <= 1:
        return f(*arrays)
    size = -(-queries // count)
    count = -(-queries // size)

    def in_blocks(array: jax.Array) -> jax.Array:
        padded = padded_to_multiple(array, 1, size)
        return padded.reshape(batch, count, size, *array.shape[2:]).swapaxes(0, 1)

    blocks = map_in_floats(jax.checkpoint(lambda block: f(*block)), tuple(map(in_blocks, arrays)))
    return jax.tree.map(lambda a: lax.collapse(a.swapaxes(0, 1), 1, 3)[:, :queries], blocks)


def _seen_counts(query: jax.Array, key: jax.Array, counts: Any, is_causal: bool) -> jax.Array:
    """`[B, Sq, 1]`: each query may see so many keys, from the first."""
    row = vary_as(lax.broadcasted_iota(jnp.int32, (*query.shape[:2], 1), 1), query)
    queries, keys = query.shape[1], key.shape[1]
    if counts is not None:
        queries, keys = (count[:, None, None] for count in counts)
    seen = row + 1 + keys - queries if is_causal else jnp.zeros_like(row) + keys
    return jnp.where(row < queries, seen, 0)


def index_top_k(
    query: jax.Array, key: jax.Array, weights: jax.Array, counts: Any, *, k: int, is_causal: bool
) -> tuple[jax.Array, jax.Array]:
    wide = checks.compute_dtype(query, weights)
    wide_key = key[:, :, 0].astype(wide)

    def best_keys(query: jax.Array, weights: jax.Array, seen_counts: jax.Array) -> Any:
        products = jnp.einsum("bqhd,bkd->bqhk", query.astype(wide), wide_key, precision="highest")
        positive = jax.nn.relu(products)
        scores = jnp.einsum("bqh,bqhk->bqk", weights.astype(wide), positive, precision="highest")
        # With `k` more keys that nobody sees, there are always enough to choose from.
        scores = jnp.pad(scores, ((0, 0), (0, 0), (0, k)))
        is_seen = lax.broadcasted_iota(jnp.int32, scores.shape, 2) < seen_counts
        indices = _best(jnp.where(is_seen, _merit(scores), -jnp.inf), k=k)
        best = jnp.take_along_axis(scores, indices, axis=2, mode="promise_in_bounds")
        is_hidden = indices >= seen_counts
        return jnp.where(is_hidden, -1, indices), jnp.where(is_hidden, -jnp.inf, best)

    arrays = query, weights, _seen_counts(query, key, counts, is_causal)
    return _by_blocks(best_keys, arrays, query.shape[2] * key.shape[1] + k, 4 * key.size)


def _merit(scores: jax.Array) -> jax.Array:
    """A NaN comes first, so that it shows. `lax.top_k` goes by its sign, and by that of a zero."""
    scores = lax.stop_gradient(scores)
    return jnp.where(jnp.isnan(scores), jnp.inf, jnp.where(scores == 0, 0, scores))


def best_by_sorting(merit: jax.Array, *, k: int) -> jax.Array:
    numbers = lax.broadcasted_iota(jnp.int32, merit.shape, merit.ndim - 1)
    return lax.sort((-merit, vary_as(numbers, merit)), is_stable=True)[1][..., :k]


def _best_by_top_k(merit: jax.Array, *, k: int) -> jax.Array:
    return lax.top_k(merit, k)[1]


_best = Pass(
    best_by_sorting,
    [Form("formula", EVERYWHERE, _best_by_top_k, is_for_one_device=True)],
    name="index_top_k",
)


def is_in_the_list(indices: jax.Array) -> jax.Array:
    """A query's list ends at its first negative entry."""
    return jnp.cumsum(indices < 0, axis=-1, dtype=jnp.int32) == 0


def sparse_attention(
    inputs: Inputs,
    indices: jax.Array,
    counts: Any,
    known: Known,
    *,
    is_causal: bool,
    wants_true_largest: bool = False,
) -> Results:
    """Each query is one row of attention's batch, with its heads for queries and its own keys."""
    query, key, value, _, _, scale = inputs
    # The gradient of a key that many queries list is a long sum, so the keys are widened first.
    wide_key, wide_value = (array[:, :, 0].astype(scale.dtype) for array in (key, value))

    def attend(query: jax.Array, indices: jax.Array, is_listed: jax.Array) -> Results:
        def gathered(rows: jax.Array) -> jax.Array:
            if rows.shape[1] == 0:
                rows = jnp.pad(rows, ((0, 0), (0, 1), (0, 0)))
            own = jax.vmap(lambda rows, indices: rows.at[indices].get(mode="clip"))(rows, indices)
            return as_rows(jnp.where(is_listed[..., None], own, 0).astype(query.dtype))

        def as_rows(array: jax.Array) -> jax.Array:
            return lax.collapse(array, 0, 2)[:, :, None]

        own = Inputs(as_rows(query), gathered(wide_key), gathered(wide_value), None, None, scale)
        pattern = Pattern(band_array(Band()), lax.collapse(is_listed, 0, 2)[:, None, None])
        results = core.attend(own, pattern, known)
        if wants_true_largest:
            results = core.with_true_largest(own, pattern, results, known)
        return jax.tree.map(lambda a: a.reshape(*query.shape[:3], *a.shape[3:]), results)

    is_listed = is_in_the_list(indices) & (indices < _seen_counts(query, key, counts, is_causal))
    cost = indices.shape[2] * (key.shape[3] + value.shape[3] + query.shape[2])
    return _by_blocks(attend, (query, indices, is_listed), cost, key.size + value.size)
