"""A block of queries in attention's formula, and the loops over such blocks.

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
from npujax._core.soft_cap import capped
from npujax._ops.attention.dropout import is_kept
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import KeySpans
from npujax._ops.attention.stages import Stage, stages


class BlockPlan(NamedTuple):
    block: int
    widens: bool  # A CPU multiplies float32 faster than 16 bits, and an accelerator slower.


FOR_CPUS, FOR_ACCELERATORS = BlockPlan(block=256, widens=True), BlockPlan(block=512, widens=False)


@dataclass(frozen=True)
class Block:
    """Consecutive queries, against the `k` consecutive keys that any of them may see.

    The whole `key` and `value` are `[B, K, Sk, d]`.
    """

    inputs: Inputs
    spans: KeySpans
    known: Known
    first: Any
    size: Any
    first_key: Any
    key_count: Any

    def rows(self, array: jax.Array, axis: int = 1) -> jax.Array:
        if array.shape[axis] in (1, self.size):
            return array
        return lax.dynamic_slice_in_dim(array, self.first, self.size, axis)

    def columns(self, array: jax.Array, axis: int) -> jax.Array:
        if array.shape[axis] in (1, self.key_count):
            return array
        return lax.dynamic_slice_in_dim(array, self.first_key, self.key_count, axis)

    def tile(self, array: jax.Array) -> jax.Array:
        """This block's part of a mask or a bias."""
        return self.columns(self.rows(array, 2), 3)

    @cached_property
    def key(self) -> jax.Array:
        return self.columns(self.inputs.key, 2)

    @cached_property
    def value(self) -> jax.Array:
        return self.columns(self.inputs.value, 2)

    def added_to_keys(self, sums: jax.Array, terms: jax.Array) -> jax.Array:
        if sums.shape == terms.shape:
            return sums + terms
        return lax.dynamic_update_slice_in_dim(
            sums, self.columns(sums, 2) + terms, self.first_key, 2
        )

    def with_tile(self, array: Any, tile: jax.Array) -> jax.Array:
        corner = [jnp.asarray(start, jnp.int32) for start in (0, 0, self.first, self.first_key)]
        return lax.dynamic_update_slice(array, tile, corner)

    def written(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        if array.shape == rows.shape:
            return rows.astype(array.dtype)
        return lax.dynamic_update_slice_in_dim(array, rows.astype(array.dtype), self.first, 1)

    def product(self, equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(self.inputs.key.dtype), b.astype(self.inputs.key.dtype)
        precision, dtype = self.known.precision, self.inputs.scale.dtype
        return jnp.einsum(equation, a, b, precision=precision, preferred_element_type=dtype)

    def grouped(self, array: jax.Array, axis: int) -> jax.Array:
        """The query heads' `axis` as `h` and `g`."""
        key_heads = self.inputs.key.shape[1]
        heads = key_heads, array.shape[axis] // key_heads
        return array.reshape(*array.shape[:axis], *heads, *array.shape[axis + 1 :])

    def with_keys(self, per_query: jax.Array, per_key: jax.Array) -> jax.Array:
        """`[B, q, N, d]` and `[B, K, k, d]` to `[B, N, q, k]`."""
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
        """This block's part of `[Sq]` or `[B, Sq]`, as `[B or 1, 1, q, 1]`."""
        return self.rows(jnp.atleast_2d(values))[:, None, :, None]

    def key_numbers(self) -> jax.Array:
        within_block = jnp.arange(self.key_count, dtype=jnp.int32)
        return (jnp.asarray(self.first_key, jnp.int32) + within_block)[None, None, None, :]

    @cached_property
    def is_seen(self) -> jax.Array:
        """`[B or 1, N or 1, q, k]`. A bias of -inf hides a key, as the mask does."""
        keys, spans = self.key_numbers(), self.spans
        seen = (self.of_each_query(spans.begin) <= keys) & (keys < self.of_each_query(spans.end))
        if spans.mask is not None and spans.mask_shift is not None:
            columns = keys - self.of_each_query(spans.mask_shift)
            seen &= jnp.take_along_axis(self.rows(spans.mask, 2), columns, 3, mode="clip")
        elif spans.mask is not None:
            seen &= self.tile(spans.mask)
        if self.inputs.bias is not None:
            seen &= self.tile(self.inputs.bias) != -jnp.inf
        return seen

    @cached_property
    def sees_a_key(self) -> jax.Array:
        """`[B or 1, q, N or 1, 1]`."""
        if self.spans.mask is None and self.inputs.bias is None:
            return self.of_each_query(self.spans.begin < self.spans.end).swapaxes(1, 2)
        return self.is_seen.any(-1, keepdims=True).swapaxes(1, 2)

    def rows_without_padding(self, array: jax.Array) -> jax.Array:
        """These rows, but zero for a query that sees no key, since padding may hold NaN."""
        return jnp.where(self.sees_a_key, self.rows(array), 0)

    @cached_property
    def scores(self) -> jax.Array:
        """The logits before the bias and the mask."""
        products = self.with_keys(self.rows_without_padding(self.inputs.query), self.key)
        return capped(self.inputs.scale * products, self.known.soft_cap)

    def logits(self) -> jax.Array:
        """`[B, N, q, k]`, and -inf where hidden."""
        logits, bias = self.scores, self.inputs.bias
        if bias is not None:
            logits += self.tile(bias).astype(logits.dtype)
        return jnp.where(self.is_seen, logits, -jnp.inf)

    def largest(self, logits: jax.Array) -> jax.Array:
        """`[B, q, N]`."""
        largest = logits.max(-1, initial=jnp.finfo(logits.dtype).min).transpose(0, 2, 1)
        if self.inputs.sink is not None:
            largest = jnp.maximum(largest, self.inputs.sink[None, None, :])
        return lax.stop_gradient(largest)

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


def over_blocks(
    step: Callable[[Block, Any], Any],
    state: Any,
    inputs: Inputs,
    spans: KeySpans,
    known: Known,
    plan: BlockPlan,
) -> Any:
    """Passes `state` through `step(block, state)` for each block of queries."""
    key, value = (without_unseen_keys(array, spans) for array in (inputs.key, inputs.value))
    if plan.widens:
        key, value = key.astype(inputs.scale.dtype), value.astype(inputs.scale.dtype)
    # Otherwise XLA transposes them again for each block.
    inputs = inputs._replace(key=key.swapaxes(1, 2), value=value.swapaxes(1, 2))

    queries, keys, left = inputs.query.shape[1], key.shape[1], known.window.left

    def advance(first: Any, size: Any, key_count: Any, state: Any) -> Any:
        first_key: Any = 0
        if left is not None and key_count != keys:
            bounded_left = min(max(left, -keys), queries)  # So that it fits in int32.
            first_key = jnp.clip(first - bounded_left, 0, keys - key_count)
        block = Block(inputs, spans, known, first, size, first_key, key_count)
        return step(block, state)

    def advance_through(stage: Stage, state: Any) -> Any:
        def body(index: jax.Array, state: Any) -> Any:
            return advance(stage.first + index * stage.size, stage.size, stage.key_count, state)

        if stage.blocks == 1:
            return advance(stage.first, stage.size, stage.key_count, state)
        return lax.fori_loop(0, stage.blocks, body, state)

    state = jax.tree.map(lambda array: vary_as(array, inputs.query), state)
    if not checks.is_static(queries, keys):
        return advance(0, queries, keys, state)
    for stage in stages(known.window, queries, keys, plan.block):
        state = advance_through(stage, state)
    return state


def without_unseen_keys(array: jax.Array, spans: KeySpans) -> jax.Array:
    """Keys or values, with zeros past the last that is seen, where padding may hold NaN."""
    ends = jnp.where(spans.begin < spans.end, spans.end, 0)
    last_end = jnp.atleast_2d(ends).max(1, keepdims=True, initial=0)
    is_used = jnp.arange(array.shape[1], dtype=jnp.int32)[None, :] < last_end
    return jnp.where(is_used[:, :, None, None], array, 0)
