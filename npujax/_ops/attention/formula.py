"""Attention's passes in plain JAX, for a block of queries at a time, in `scale`'s dtype."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.soft_cap import through_cap
from npujax._core.spoiling import spoiled
from npujax._ops.attention.blocks import (
    FOR_CPUS,
    Block,
    BlockPlan,
    over_blocks,
    without_unseen_keys,
)
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Gradients, Inputs, Results, logits_shape
from npujax._ops.attention.spans import KeySpans


def _by_head(per_query: jax.Array) -> jax.Array:
    """`[B, q, N]` as `[B, N, q, 1]`."""
    return per_query.transpose(0, 2, 1)[..., None]


def rounding_error(wide: jax.Array, dtype: Any) -> jax.Array:
    # Without the barrier XLA would skip a conversion that is undone at once.
    return wide - lax.optimization_barrier(wide.astype(dtype)).astype(wide.dtype)


def inverse(total: jax.Array) -> jax.Array:
    is_empty = total == 0
    return jnp.where(is_empty, 0, 1 / jnp.where(is_empty, 1, total))


def with_sink(results: Results, sink: jax.Array | None) -> Results:
    """From the results of the keys alone."""
    if sink is None:
        return results
    sinks = jnp.broadcast_to(sink, results.total.shape).astype(results.total.dtype)
    largest = lax.stop_gradient(jnp.maximum(results.largest, sinks))
    of_keys = results.total * jnp.exp(results.largest - largest)
    total = of_keys + jnp.exp(sinks - largest)
    keys_share = of_keys * inverse(total)
    out = results.out.astype(total.dtype) * keys_share[..., None]
    return Results(out.astype(results.out.dtype), largest, total)


def spoiled_results(results: Results, bad_queries: jax.Array | None) -> Results:
    out, total = spoiled(results.out, bad_queries), spoiled(results.total, bad_queries)
    return results._replace(out=out, total=total)


def spoiled_gradients(gradients: Gradients, spans: KeySpans) -> Gradients:
    dlogits = gradients.dlogits
    if dlogits is not None and spans.bad_queries is not None:
        dlogits = spoiled(dlogits, spans.bad_queries[:, None, :])
    return gradients._replace(
        dquery=spoiled(gradients.dquery, spans.bad_queries),
        dkey=spoiled(gradients.dkey, spans.bad_keys),
        dvalue=spoiled(gradients.dvalue, spans.bad_keys),
        dlogits=dlogits,
        dscale=spoiled(gradients.dscale, spans.bad_queries),
    )


def _softmax(block: Block) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`(weights, largest, total)`, where the weights are still to be divided by the total."""
    logits, sink = block.logits(), block.inputs.sink
    largest = block.largest(logits)
    weights = jnp.exp(logits - _by_head(largest))
    total = weights.sum(-1).transpose(0, 2, 1)
    if sink is not None:
        total += jnp.exp(sink[None, None, :] - largest)
    return weights, largest, total


def attention_forward(
    inputs: Inputs, spans: KeySpans, *, known: Known, keeps_lost: bool, plan: BlockPlan = FOR_CPUS
) -> Results:
    query, _, value, _, _, scale = inputs

    def step(block: Block, results: Results) -> Results:
        weights, largest, total = _softmax(block)
        sums = block.over_keys(block.dropped_out(weights), block.value)
        out = jnp.where(block.sees_a_key, sums * inverse(total)[..., None], 0)
        lost = rounding_error(out, query.dtype) if keeps_lost else None
        return jax.tree.map(block.written, results, Results(out, largest, total, lost))

    per_query = jnp.zeros(query.shape[:3], scale.dtype)
    out = jnp.zeros((*query.shape[:3], value.shape[3]), query.dtype)
    lost = out if keeps_lost else None
    zeros = Results(out, per_query, per_query, lost)
    return spoiled_results(over_blocks(step, zeros, inputs, spans, known, plan), spans.bad_queries)


def attention_largest(
    inputs: Inputs, spans: KeySpans, given: jax.Array, *, known: Known, plan: BlockPlan = FOR_CPUS
) -> jax.Array:
    """Each query's largest logit. `given` is the forward pass's `largest`."""

    def step(block: Block, largest: jax.Array) -> jax.Array:
        return block.written(largest, block.largest(block.logits()))

    return over_blocks(step, jnp.zeros_like(given), inputs, spans, known, plan)


def attention_backward(
    inputs: Inputs,
    spans: KeySpans,
    results: Results,
    dout: jax.Array,
    dlse: jax.Array | None,
    *,
    known: Known,
    wants_dlogits: bool,
    plan: BlockPlan = FOR_CPUS,
) -> Gradients:
    """Without `lost`, `results` may be those of more keys than `inputs`, as in ring attention."""
    query, key, value, _, _, scale = inputs
    dtype = scale.dtype
    per_query = jnp.zeros_like(results.total)
    dlse = per_query if dlse is None else dlse
    largest = jnp.maximum(results.largest, jnp.finfo(dtype).min)

    def step(block: Block, gradients: Gradients) -> Gradients:
        sees_a_key = block.sees_a_key[..., 0]
        queries, outs, douts = map(block.rows_without_padding, (query, results.out, dout))
        dweights = block.dropped_out(block.with_keys(douts, block.value))
        if results.lost is None:
            weights = jnp.exp(block.logits() - _by_head(block.rows(largest)))
            weights *= _by_head(jnp.where(sees_a_key, inverse(block.rows(results.total)), 0))
            mean = jnp.sum(douts.astype(dtype) * outs.astype(dtype), -1)
        else:  # The block has every key, so it needs nothing that was rounded.
            weights, _, total = _softmax(block)
            weights *= _by_head(inverse(total))
            mean = jnp.where(sees_a_key, jnp.sum(weights * dweights, -1).transpose(0, 2, 1), 0)
        mean -= block.rows(dlse)
        # The sink's gradient needs the mean of a query that sees no key, and no logit's does.
        dlogits = weights * (dweights - _by_head(jnp.where(sees_a_key, mean, 0)))
        dscores = through_cap(dlogits, block.scores, known.soft_cap)
        unscaled = block.over_keys(dscores, block.key)
        if block.key.dtype != dtype:  # That product rounded `dscores`, which must still cancel.
            unscaled += block.over_keys(rounding_error(dscores, block.key.dtype), block.key)
        unscaled = jnp.where(block.sees_a_key, unscaled, 0)
        dkey = scale * block.over_queries(dscores, queries)
        dvalue = block.over_queries(block.dropped_out(weights), douts)
        return Gradients(
            dquery=block.written(gradients.dquery, scale * unscaled),
            dkey=block.added_to_keys(gradients.dkey, dkey),
            dvalue=block.added_to_keys(gradients.dvalue, dvalue),
            dlogits=block.with_tile(gradients.dlogits, dlogits) if wants_dlogits else None,
            dscale=block.written(gradients.dscale, jnp.sum(queries.astype(dtype) * unscaled, -1)),
            mean_dweight=block.written(gradients.mean_dweight, mean),
        )

    zeros = Gradients(
        dquery=jnp.zeros_like(query),
        dkey=jnp.zeros_like(key.swapaxes(1, 2), dtype),
        dvalue=jnp.zeros_like(value.swapaxes(1, 2), dtype),
        dlogits=jnp.zeros(logits_shape(query, key), dtype) if wants_dlogits else None,
        dscale=per_query,
        mean_dweight=per_query,
    )
    gradients = over_blocks(step, zeros, inputs, spans, known, plan)
    dkey, dvalue = (
        without_unseen_keys(sums.swapaxes(1, 2), spans).astype(key.dtype)
        for sums in (gradients.dkey, gradients.dvalue)
    )
    return spoiled_gradients(gradients._replace(dkey=dkey, dvalue=dvalue), spans)
