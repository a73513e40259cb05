"""The passes of attention on a paged cache, in plain JAX, in `scale`'s dtype.

The keys and values of `inputs` are pages. `walk.py` names the axes.
"""

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.spoiling import spoiled
from npujax._ops.attention.core import log_sum_exp
from npujax._ops.attention.formula import inverse, spoiled_results, with_sink
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import Pattern
from npujax._ops.kv_cache.slots import by_slot
from npujax._ops.kv_cache.walk import Block, Walk, over_keys, with_keys


def _softmax(walk: Walk, inputs: Inputs, known: Known) -> Results:
    """Each query keeps its largest logit so far, and rescales its sums when that grows."""
    queries = walk.split(inputs.query)
    lowest = float(jnp.finfo(queries.dtype).min)

    def step(block: Block, running: Results) -> Results:
        logits = block.logits(queries, inputs.scale, known.soft_cap)
        largest = lax.stop_gradient(jnp.maximum(running.largest, logits.max(-1)))
        weights, shrink = jnp.exp(logits - largest[..., None]), jnp.exp(running.largest - largest)
        sums = running.out * shrink[..., None] + over_keys(weights, block.values)
        return Results(sums, largest, running.total * shrink + weights.sum(-1))

    total = jnp.zeros(queries.shape[:-1], queries.dtype)
    sums = jnp.zeros((*total.shape, inputs.value.shape[3]), queries.dtype)
    sums, largest, total, _ = walk.through(step, Results(sums, total + lowest, total))
    out = walk.join(sums * inverse(total)[..., None])
    return with_sink(Results(out, walk.join(largest, lowest), walk.join(total)), inputs.sink)


def _without_keys(inputs: Inputs) -> Results:
    total = jnp.zeros_like(inputs.query[..., :1].sum(-1), inputs.scale.dtype)
    out = jnp.broadcast_to(total[..., None], (*total.shape, inputs.value.shape[3]))
    return with_sink(Results(out, total + jnp.finfo(total.dtype).min, total), inputs.sink)


def _is_empty(inputs: Inputs, table: jax.Array) -> bool:
    return 0 in (*inputs.query.shape[:2], table.shape[0])


def paged_forward(
    inputs: Inputs, table: jax.Array, pattern: Pattern, *, known: Known, stops_early: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`"""
    if _is_empty(inputs, table):
        results = _without_keys(inputs)
    else:
        walk = Walk(inputs, table, pattern, stops_early)
        results = spoiled_results(_softmax(walk, inputs, known), walk.seen.is_bad)
    return results.out.astype(inputs.query.dtype), log_sum_exp(results)


def paged_backward(
    inputs: Inputs,
    table: jax.Array,
    pattern: Pattern,
    dout: jax.Array,
    dlse: jax.Array,
    *,
    known: Known,
    stops_early: bool = False,
) -> Inputs:
    """It finds the results again, since the forward pass has rounded them."""
    if _is_empty(inputs, table):
        _, pull = jax.vjp(lambda inputs: log_sum_exp(_without_keys(inputs)), inputs)
        return pull(dlse)[0]
    walk = Walk(inputs, table, pattern, stops_early)
    results = _softmax(walk, inputs, known)
    queries, douts, largest = map(walk.split, (inputs.query, dout, results.largest))
    inverse_total = walk.split(inverse(results.total))
    # What each weight's gradient is measured against.
    mean_dweight = walk.join(jnp.sum(douts * walk.split(results.out), -1)) - dlse
    means = walk.split(mean_dweight)

    def effect(block: Block, queries: jax.Array, scale: jax.Array) -> jax.Array:
        """A number whose gradients are this block's share of the gradients."""
        logits = block.logits(queries, scale, known.soft_cap)
        weights = jnp.exp(logits - largest[..., None]) * inverse_total[..., None]
        return jnp.sum(weights * (with_keys(douts, block.values) - means[..., None]))

    def through_values(block: Block, sums: jax.Array) -> jax.Array:
        def of_values(values: jax.Array) -> jax.Array:
            return effect(block._replace(values=values), queries, inputs.scale)

        return _added(sums, block, jax.grad(of_values)(block.values))

    def through_logits(block: Block, sums: tuple) -> tuple:
        def of_logits(queries: jax.Array, keys: jax.Array, scale: jax.Array) -> jax.Array:
            return effect(block._replace(keys=keys), queries, scale)

        dqueries, dkeys, dscale = jax.grad(of_logits, (0, 1, 2))(queries, block.keys, inputs.scale)
        return sums[0] + dqueries, _added(sums[1], block, dkeys), sums[2] + dscale

    def zeros_for(pages: jax.Array, zero: jax.Array) -> jax.Array:
        return jnp.broadcast_to(zero, by_slot(pages).shape)

    def rounded(sums: jax.Array, pages: jax.Array) -> jax.Array:
        return sums.astype(pages.dtype).reshape(pages.shape)

    zero = jnp.zeros_like(inputs.scale)
    dvalue = rounded(walk.through(through_values, zeros_for(inputs.value, zero)), inputs.value)
    # A zero that waits for the first walk lets the second reuse the memory of its wide sums.
    zero = (jnp.count_nonzero(dvalue[:1, :1]) >> 31).astype(zero.dtype)
    zeros = jnp.zeros_like(queries), zeros_for(inputs.key, zero), zero
    dqueries, dkey, dscale = walk.through(through_logits, zeros)

    is_bad, dsink = walk.seen.is_bad, None
    if inputs.sink is not None:
        sinks = inputs.sink[None, :].astype(results.total.dtype)
        sinks_share = jnp.exp(sinks - results.largest) * inverse(results.total)
        dsink = -spoiled(sinks_share * mean_dweight, is_bad).sum(0).astype(inputs.sink.dtype)
    dquery = spoiled(walk.join(dqueries), is_bad).astype(inputs.query.dtype)
    dscale = spoiled(dscale, is_bad.any())
    return Inputs(dquery, rounded(dkey, inputs.key), dvalue, None, dsink, dscale)


def _added(sums: jax.Array, block: Block, terms: jax.Array) -> jax.Array:
    """`sums` has a row for each slot, and `terms` for each of the block's keys."""
    if 0 in sums.shape:
        return sums
    return sums.at[block.slots].add(terms, mode="drop", wrap_negative_indices=False)
