"""Attention's passes in plain JAX, for a block of queries at a time, in `scale`'s dtype."""

import jax
import jax.numpy as jnp

from npujax._core.soft_cap import through_cap
from npujax._ops.attention.blocks import FOR_CPUS, Block, BlockPlan, over_blocks
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Gradients, Inputs, Results, logits_shape
from npujax._ops.attention.spans import KeySpans


def _by_head(per_query: jax.Array) -> jax.Array:
    """`[B, q, N]` as `[B, N, q, 1]`."""
    return per_query.transpose(0, 2, 1)[..., None]


def inverse(total: jax.Array) -> jax.Array:
    is_empty = total == 0
    return jnp.where(is_empty, 0, 1 / jnp.where(is_empty, 1, total))


def attention_forward(
    inputs: Inputs, spans: KeySpans, *, known: Known, plan: BlockPlan = FOR_CPUS
) -> Results:
    query, _, value, _, sink, scale = inputs

    def step(block: Block, results: Results) -> Results:
        logits = block.logits()
        largest = block.largest(logits)
        weights = jnp.exp(logits - _by_head(largest))
        total = weights.sum(-1).transpose(0, 2, 1)
        if sink is not None:
            total += jnp.exp(sink[None, None, :] - largest)
        out = block.over_keys(block.dropped_out(weights), block.value)
        out *= inverse(total)[..., None]
        return Results(*map(block.written, results, (out, largest, total)))

    per_query = jnp.zeros(query.shape[:3], scale.dtype)
    out = jnp.zeros((*query.shape[:3], value.shape[3]), query.dtype)
    return over_blocks(step, Results(out, per_query, per_query), inputs, spans, known, plan)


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
    """`results` may be those of more keys than `inputs` has, as in ring attention."""
    query, key, value, _, _, scale = inputs
    dtype = scale.dtype
    per_query = jnp.zeros_like(results.total)
    dlse = per_query if dlse is None else dlse
    largest = jnp.maximum(results.largest, jnp.finfo(dtype).min)

    def step(block: Block, gradients: Gradients) -> Gradients:
        weights = jnp.exp(block.logits() - _by_head(block.rows(largest)))
        weights *= _by_head(inverse(block.rows(results.total)))
        queries, outs, douts = map(block.rows_without_padding, (query, results.out, dout))
        dweights = block.dropped_out(block.with_keys(douts, block.value))
        mean = jnp.sum(douts.astype(dtype) * outs.astype(dtype), -1) - block.rows(dlse)
        # The sink's gradient needs the mean of a query that sees no key, and no logit's does.
        mean_for_logits = jnp.where(block.sees_a_key[..., 0], mean, 0)
        dlogits = weights * (dweights - _by_head(mean_for_logits))
        dscores = through_cap(dlogits, block.scores, known.soft_cap)
        unscaled = block.over_keys(dscores, block.key)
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
        sums.swapaxes(1, 2).astype(key.dtype) for sums in (gradients.dkey, gradients.dvalue)
    )
    return gradients._replace(dkey=dkey, dvalue=dvalue)
