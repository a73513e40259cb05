"""Attention's passes in plain JAX, for a block of queries at a time, in `scale`'s dtype.

In the products `b` is the batch, `q` and `k` a query and a key, `h` a key head, `g` one of the
query heads that read it, and `d` a feature.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks
from npujax._core.sharding import vary_as
from npujax._ops.attention.dropout import is_kept
from npujax._ops.attention.spans import KeySpans


class Inputs(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None  # With four axes, of which any may be 1.
    sink: jax.Array | None
    scale: jax.Array


class Results(NamedTuple):
    """The last two are `[B, Sq, N]`. Their derivatives take `largest` for a constant."""

    out: jax.Array
    largest: jax.Array  # Of the seen logits and the sink, but at least the lowest finite number.
    total: jax.Array  # Of `exp(logit - largest)`, before dropout. It is 0 if there is no logit.


class Gradients(NamedTuple):
    """The backward pass's results. The last three still have to be summed."""

    dquery: jax.Array
    dkey: jax.Array
    dvalue: jax.Array
    dlogits: jax.Array | None  # `[B, N, Sq, Sk]`, if it was asked for.
    dscale: jax.Array  # `[B, Sq, N]`
    mean_dweight: jax.Array  # `[B, Sq, N]`: what each weight's gradient is measured against.


class BlockPlan(NamedTuple):
    block: int
    widens: bool  # A CPU multiplies float32 faster than 16 bits, and an accelerator slower.


FOR_CPUS, FOR_ACCELERATORS = BlockPlan(block=256, widens=True), BlockPlan(block=512, widens=False)


@dataclass(frozen=True)
class _Block:
    """Some consecutive queries, against every key. `key` and `value` are `[B, K, Sk, d]`."""

    inputs: Inputs
    spans: KeySpans
    precision: lax.PrecisionLike
    first: Any
    size: Any

    def rows(self, array: jax.Array, axis: int = 1) -> jax.Array:
        if array.shape[axis] in (1, self.size):
            return array
        return lax.dynamic_slice_in_dim(array, self.first, self.size, axis)

    def written(self, array: jax.Array, rows: jax.Array, axis: int = 1) -> jax.Array:
        if array.shape == rows.shape:
            return rows.astype(array.dtype)
        return lax.dynamic_update_slice_in_dim(array, rows.astype(array.dtype), self.first, axis)

    def product(self, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(self.inputs.key.dtype), b.astype(self.inputs.key.dtype)
        dtype = self.inputs.scale.dtype
        return jnp.einsum(equation, a, b, precision=self.precision, preferred_element_type=dtype)

    def grouped(self, array: jax.Array, axis: int) -> jax.Array:
        """The query heads' `axis` as `h` and `g`."""
        key_heads = self.inputs.key.shape[1]
        heads = key_heads, array.shape[axis] // key_heads
        return array.reshape(*array.shape[:axis], *heads, *array.shape[axis + 1 :])

    def with_keys(self, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
        """`[B, q, N, d]` and `[B, K, Sk, d]` to `[B, N, q, Sk]`."""
        products = self.product(
            "bhgqd,bhkd->bhgqk", self.grouped(per_query.swapaxes(1, 2), 1), per_key
        )
        return lax.collapse(products, 1, 3)

    def over_keys(self, weights: jax.Array, per_key: jax.Array) -> jax.Array:
        sums = self.product("bhgqk,bhkd->bhgqd", self.grouped(weights, 1), per_key)
        return lax.collapse(sums, 1, 3).swapaxes(1, 2)

    def over_queries(self, weights: jax.Array, per_query: jax.Array) -> jax.Array:
        operands = self.grouped(weights, 1), self.grouped(per_query.swapaxes(1, 2), 1)
        return self.product("bhgqk,bhgqd->bhkd", *operands)

    def of_each_query(self, values: jax.Array) -> jax.Array:
        return self.rows(values, 0)[None, None, :, None]

    def key_numbers(self) -> jax.Array:
        return jnp.arange(self.inputs.key.shape[2], dtype=jnp.int32)[None, None, None, :]

    @cached_property
    def is_seen(self) -> jax.Array:
        """`[B or 1, N or 1, q, Sk]`. A bias of -inf hides a key, as the mask does."""
        keys, spans = self.key_numbers(), self.spans
        seen = (self.of_each_query(spans.begin) <= keys) & (keys < self.of_each_query(spans.end))
        if spans.mask is not None:
            mask = self.rows(spans.mask, 2)
            if spans.mask_shift is not None:
                columns = keys - self.of_each_query(spans.mask_shift)
                mask = jnp.take_along_axis(mask, columns, 3, mode="clip")
            seen &= mask
        if self.inputs.bias is not None:
            seen &= self.rows(self.inputs.bias, 2) != -jnp.inf
        return seen

    @cached_property
    def sees_a_key(self) -> jax.Array:
        """`[B or 1, q, N or 1, 1]`."""
        if self.spans.mask is None and self.inputs.bias is None:
            return self.rows(self.spans.begin < self.spans.end, 0)[None, :, None, None]
        return self.is_seen.any(-1, keepdims=True).swapaxes(1, 2)

    def rows_without_padding(self, array: jax.Array) -> jax.Array:
        """These rows, but zero for a query that sees no key, since padding may hold NaN."""
        return jnp.where(self.sees_a_key, self.rows(array), 0)

    def logits(self) -> jax.Array:
        """`[B, N, q, Sk]`, and -inf where hidden."""
        query, key, _, bias, _, scale = self.inputs
        logits = scale * self.with_keys(self.rows_without_padding(query), key)
        if bias is not None:
            logits += self.rows(bias, 2).astype(scale.dtype)
        return jnp.where(self.is_seen, logits, -jnp.inf)

    def dropped_out(self, weights: jax.Array) -> jax.Array:
        stream = self.spans.stream
        if stream is None:
            return weights
        batch, heads = weights.shape[:2]
        head = jnp.arange(batch * heads, dtype=jnp.int32).reshape(batch, heads, 1, 1)
        places = head * self.of_each_query(self.spans.head_stride)
        places += self.of_each_query(self.spans.place)
        is_weight_kept = is_kept(stream, places + self.key_numbers())
        return jnp.where(is_weight_kept, weights / stream.keep_prob, 0)


def _over_blocks(
    step: Callable[[_Block, Any], Any],
    state: Any,
    inputs: Inputs,
    spans: KeySpans,
    precision: lax.PrecisionLike,
    plan: BlockPlan,
) -> Any:
    """Passes `state` through `step(block, state)` for each block of queries."""
    # Keys past the last that is seen may be padding that holds NaN.
    is_used = jnp.arange(inputs.key.shape[1], dtype=jnp.int32) < spans.end.max(initial=0)
    key, value = (jnp.where(is_used[None, :, None, None], a, 0) for a in (inputs.key, inputs.value))
    if plan.widens:
        key, value = key.astype(inputs.scale.dtype), value.astype(inputs.scale.dtype)
    # Otherwise XLA transposes them again for each block.
    inputs = inputs._replace(key=key.swapaxes(1, 2), value=value.swapaxes(1, 2))

    def advance(first: Any, size: Any, state: Any) -> Any:
        return step(_Block(inputs, spans, precision, first, size), state)

    queries = inputs.query.shape[1]
    state = jax.tree.map(lambda array: vary_as(array, inputs.query), state)
    if not checks.is_static(queries) or queries <= plan.block:
        return advance(0, queries, state)
    blocks, rest = divmod(queries, plan.block)
    state = lax.fori_loop(0, blocks, lambda i, s: advance(i * plan.block, plan.block, s), state)
    return advance(queries - rest, rest, state) if rest else state


def _by_head(per_query: jax.Array) -> jax.Array:
    """`[B, q, N]` as `[B, N, q, 1]`."""
    return per_query.transpose(0, 2, 1)[..., None]


def inverse(total: jax.Array) -> jax.Array:
    is_empty = total == 0
    return jnp.where(is_empty, 0, 1 / jnp.where(is_empty, 1, total))


def attention_forward(
    inputs: Inputs, spans: KeySpans, *, precision: lax.PrecisionLike, plan: BlockPlan = FOR_CPUS
) -> Results:
    query, _, value, _, sink, scale = inputs

    def step(block: _Block, results: Results) -> Results:
        logits = block.logits()
        largest = logits.max(-1, initial=jnp.finfo(scale.dtype).min).transpose(0, 2, 1)
        if sink is not None:
            largest = jnp.maximum(largest, sink[None, None, :])
        largest = lax.stop_gradient(largest)
        weights = jnp.exp(logits - _by_head(largest))
        total = weights.sum(-1).transpose(0, 2, 1)
        if sink is not None:
            total += jnp.exp(sink[None, None, :] - largest)
        out = block.over_keys(block.dropped_out(weights), block.inputs.value)
        out *= inverse(total)[..., None]
        return Results(*map(block.written, results, (out, largest, total)))

    per_query = jnp.zeros(query.shape[:3], scale.dtype)
    out = jnp.zeros((*query.shape[:3], value.shape[3]), query.dtype)
    return _over_blocks(step, Results(out, per_query, per_query), inputs, spans, precision, plan)


def attention_backward(
    inputs: Inputs,
    spans: KeySpans,
    results: Results,
    dout: jax.Array,
    dlse: jax.Array,
    *,
    precision: lax.PrecisionLike,
    wants_dlogits: bool,
    plan: BlockPlan = FOR_CPUS,
) -> Gradients:
    """`results` may be those of more keys than `inputs` has, as in ring attention."""
    query, key, value, _, _, scale = inputs
    dtype = scale.dtype
    largest = jnp.maximum(results.largest, jnp.finfo(dtype).min)

    def step(block: _Block, gradients: Gradients) -> Gradients:
        weights = jnp.exp(block.logits() - _by_head(block.rows(largest)))
        weights *= _by_head(inverse(block.rows(results.total)))
        queries, outs, douts = map(block.rows_without_padding, (query, results.out, dout))
        dweights = block.dropped_out(block.with_keys(douts, block.inputs.value))
        mean = jnp.sum(douts.astype(dtype) * outs.astype(dtype), -1) - block.rows(dlse)
        # The sink's gradient needs the mean of a query that sees no key, and no logit's does.
        mean_for_logits = jnp.where(block.sees_a_key[..., 0], mean, 0)
        dlogits = weights * (dweights - _by_head(mean_for_logits))
        unscaled = block.over_keys(dlogits, block.inputs.key)
        return Gradients(
            dquery=block.written(gradients.dquery, scale * unscaled),
            dkey=gradients.dkey + scale * block.over_queries(dlogits, queries),
            dvalue=gradients.dvalue + block.over_queries(block.dropped_out(weights), douts),
            dlogits=None
            if gradients.dlogits is None
            else block.written(gradients.dlogits, dlogits, 2),
            dscale=block.written(gradients.dscale, jnp.sum(queries.astype(dtype) * unscaled, -1)),
            mean_dweight=block.written(gradients.mean_dweight, mean),
        )

    zeros = Gradients(
        dquery=jnp.zeros_like(query),
        dkey=jnp.zeros_like(key.swapaxes(1, 2), dtype),
        dvalue=jnp.zeros_like(value.swapaxes(1, 2), dtype),
        dlogits=jnp.zeros(logits_shape(query, key), dtype) if wants_dlogits else None,
        dscale=jnp.zeros_like(dlse),
        mean_dweight=jnp.zeros_like(dlse),
    )
    gradients = _over_blocks(step, zeros, inputs, spans, precision, plan)
    dkey, dvalue = (
        sums.swapaxes(1, 2).astype(key.dtype) for sums in (gradients.dkey, gradients.dvalue)
    )
    return gradients._replace(dkey=dkey, dvalue=dvalue)


def logits_shape(query: Any, key: Any) -> tuple[int, ...]:
    """`[B, N, Sq, Sk]`, or the last three if there is no batch."""
    *batch, queries, heads, _ = query.shape
    return (*batch, heads, queries, key.shape[-3])
