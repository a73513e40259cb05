"""Three ways to compute Ascend's attention for inference, from what `infer.py` has checked."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.kv_cache import antiquant, sequences
from npujax._ascend.kv_cache.layouts import Axes
from npujax._core.spoiling import spoiled
from npujax._ops.attention.api import jitted_attention
from npujax._ops.attention.known import Band, Known
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import Pattern
from npujax._ops.kv_cache.int8_pages import Int8Pages
from npujax._ops.kv_cache.paged import jitted_paged_attention


class Arrays(NamedTuple):
    """In the caller's layouts."""

    query: Any
    key: Any
    value: Any
    query_rope: Any
    key_rope: Any
    learnable_sink: Any


class Operands(NamedTuple):
    arrays: Arrays
    scale: Any
    pattern: Pattern  # True in its mask hides. Lengths are plain, or None where arrays are full.
    bias: Any
    table: Any
    scales: tuple[antiquant.Side, antiquant.Side] | None  # Of quantized keys and values.


class Plan(NamedTuple):
    route: Callable[..., tuple[jax.Array, jax.Array]]
    query_axes: Axes
    key_axes: Axes
    out_axes: Axes
    room: tuple[int, int]  # For `side_by_side`: the most queries and keys of any sequence.
    known: Known
    wants_lse: bool


def choose(
    operands: Operands, key_axes: Axes, band: Band
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """The first two routes widen only the keys that they are reading. The last takes any call."""
    if operands.pattern.mask is not None or operands.bias is not None:
        return side_by_side
    arrays, has_table = operands.arrays, operands.table is not None
    is_quantized = arrays.key.dtype in antiquant.DTYPES
    if not has_table and "T" in key_axes.letters:
        return side_by_side if is_quantized else packed
    is_an_ordinary_cache = has_table and key_axes.letters == "BSH" and arrays.key_rope is None
    is_at_the_end = band.bottom_right or band == Band()
    return paged if (is_an_ordinary_cache or is_quantized) and is_at_the_end else side_by_side


def copies_no_page(plan: Plan, operands: Operands) -> bool:
    """Whether there is a cache, and its pages are read where they lie."""
    if plan.route is not paged or operands.table is None or plan.key_axes.letters != "BSH":
        return False
    is_by_token = any(map(antiquant.is_by_token, operands.scales or ()))
    return operands.arrays.key.dtype != np.int32 and not is_by_token


@partial(jax.jit, static_argnums=0)
def run(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    out, lse = plan.route(plan, operands)
    out = plan.out_axes.from_standard(out)
    if not plan.wants_lse:
        return out, jnp.zeros(0, lse.dtype)
    lse = jnp.where(lse == -jnp.inf, jnp.inf, lse)[..., None]
    return out, lse if lse.ndim == 3 else lse.swapaxes(1, 2)


def _inputs(operands: Operands, of_queries: Callable, of_keys: Callable) -> Inputs:
    """Those two functions bring an array to the layout that the route takes."""
    arrays = operands.arrays
    query, key = of_queries(arrays.query), of_keys(arrays.key)
    if arrays.query_rope is not None:
        query = jnp.concatenate([query, of_queries(arrays.query_rope)], -1)
        key = jnp.concatenate([key, of_keys(arrays.key_rope)], -1)
    return Inputs(query, key, of_keys(arrays.value), None, arrays.learnable_sink, operands.scale)


def packed(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    inputs = _inputs(operands, plan.query_axes.to_standard, plan.key_axes.to_standard)
    return jitted_attention(inputs, operands.pattern, plan.known, True)


def _in_int8_pages(plan: Plan, operands: Operands) -> tuple[Int8Pages, Int8Pages, jax.Array]:
    """The keys, the values and their table. What must be rearranged is copied, in int8."""
    arrays, table, axes = operands.arrays, operands.table, plan.key_axes
    assert operands.scales
    stays = copies_no_page(plan, operands)

    def pages_of(cache: jax.Array, side: antiquant.Side) -> Int8Pages:
        if stays or table is None:
            stored = antiquant.as_int8(axes.to_standard(cache))
        else:
            stored = antiquant.as_int8(sequences.from_pages(cache, axes, table))
        return Int8Pages(stored, *antiquant.for_rows(side, stored.shape[1]))

    keys, values = map(pages_of, (arrays.key, arrays.value), operands.scales)
    if stays:
        return keys, values, table
    # Each sequence is now one long page. One that lacked a page of the cache is given none.
    own_page = jnp.arange(keys.shape[0], dtype=jnp.int32)
    if table is not None:
        shape = jax.eval_shape(axes.to_standard, arrays.key).shape
        is_bad = sequences.do_not_fit(operands.pattern.key_lengths, keys.shape[1], shape, table)
        own_page = jnp.where(is_bad, -1, own_page)
    return keys, values, own_page[:, None]


def paged(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    inputs = _inputs(operands, plan.query_axes.to_standard, plan.key_axes.to_standard)
    pattern, table = operands.pattern, operands.table
    if operands.scales:
        keys, values, table = _in_int8_pages(plan, operands)
        inputs = inputs._replace(key=cast(Any, keys), value=cast(Any, values))
        pattern = pattern._replace(key_lengths=_or_all(pattern.key_lengths, *keys.shape[:2]))
    if inputs.query.ndim == 3:
        return jitted_paged_attention(inputs, table, pattern, plan.known, True)
    batch, size = inputs.query.shape[:2]
    lengths = _or_all(pattern.query_lengths, batch, size)
    is_bad = sequences.do_not_fit(lengths, size, inputs.query.shape)
    lengths = jnp.where(is_bad, size, lengths)
    packed = inputs._replace(query=sequences.to_packed(inputs.query, lengths, batch * size))
    pattern = pattern._replace(
        query_lengths=lengths, key_lengths=spoiled(pattern.key_lengths, is_bad)
    )
    out, lse = jitted_paged_attention(packed, table, pattern, plan.known, True)
    lse = sequences.without_padding(sequences.from_packed(lse, lengths, size), lengths, -jnp.inf)
    return sequences.from_packed(out, lengths, size), lse


def _or_all(lengths: jax.Array | None, batch: int, size: int) -> jax.Array:
    return jnp.full(batch, size, jnp.int32) if lengths is None else lengths


def side_by_side(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """Copies the sequences into `[B, S, N, D]`, and runs attention on each with its own lengths."""
    pattern, (queries, keys) = operands.pattern, plan.room
    query_shape = jax.eval_shape(plan.query_axes.to_standard, operands.arrays.query).shape
    key_shape = jax.eval_shape(plan.key_axes.to_standard, operands.arrays.key).shape
    is_packed = len(query_shape) == 3
    batch = len(pattern.query_lengths) if is_packed else query_shape[0]
    query_lengths = _or_all(pattern.query_lengths, batch, queries)
    key_lengths = _or_all(pattern.key_lengths, batch, keys)
    is_bad = sequences.do_not_fit(query_lengths, queries, query_shape)
    is_bad |= sequences.do_not_fit(key_lengths, keys, key_shape, operands.table)

    def dense(axes: Axes, lengths: jax.Array, size: int, array: jax.Array) -> jax.Array:
        if is_packed:
            return sequences.from_packed(axes.to_standard(array), lengths, size)
        return sequences.without_padding(axes.to_standard(array)[:, :size], lengths)

    def of_keys(array: jax.Array) -> jax.Array:
        if operands.table is None:
            return dense(plan.key_axes, key_lengths, keys, array)
        copied = sequences.from_pages(array, plan.key_axes, operands.table)
        return sequences.without_padding(copied[:, :keys], key_lengths)

    def widened(stored: jax.Array, side: antiquant.Side) -> jax.Array:
        values = antiquant.widened(stored, side, operands.scale.dtype)
        return sequences.without_padding(values, key_lengths)

    inputs = _inputs(operands, partial(dense, plan.query_axes, query_lengths, queries), of_keys)
    if operands.scales:
        key, value = map(widened, (inputs.key, inputs.value), operands.scales)
        inputs = inputs._replace(query=inputs.query.astype(key.dtype), key=key, value=value)
    bias = None if operands.bias is None else operands.bias[..., :queries, :keys]
    mask = None if pattern.mask is None else ~pattern.mask[..., :queries, :keys].astype(bool)
    by_rows = Pattern(pattern.band, mask, row_lengths=(query_lengths, spoiled(key_lengths, is_bad)))
    out, lse = jitted_attention(inputs._replace(bias=bias), by_rows, plan.known, True)
    out = out.astype(operands.arrays.query.dtype)
    lse = sequences.without_padding(lse, query_lengths, -jnp.inf)

    if is_packed:
        out = sequences.to_packed(out, query_lengths, query_shape[0])
        lse = sequences.to_packed(lse, query_lengths, query_shape[0], -jnp.inf)
        is_bad = sequences.for_each_token(is_bad, query_lengths, query_shape[0])
    else:
        missing = (0, 0), (0, query_shape[1] - queries), (0, 0)
        out, lse = jnp.pad(out, (*missing, (0, 0))), jnp.pad(lse, missing, constant_values=-jnp.inf)
    return spoiled(out, is_bad), spoiled(lse, is_bad)
