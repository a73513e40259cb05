"""Three ways to compute Ascend's attention for inference, from what `infer.py` has checked."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from npujax._ascend.kv_cache import sequences
from npujax._ascend.kv_cache.layouts import Axes
from npujax._core.spoiling import spoiled
from npujax._ops.attention.api import jitted_attention
from npujax._ops.attention.known import Band, Known
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import Pattern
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


class Plan(NamedTuple):
    route: Callable[..., tuple[jax.Array, jax.Array]]
    query_axes: Axes
    key_axes: Axes
    out_axes: Axes
    room: tuple[int, int]  # For `side_by_side`: the most queries and keys of any sequence.
    known: Known


def choose(
    arrays: Arrays, key_axes: Axes, pattern: Pattern, band: Band, bias: Any, table: Any
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """The first two routes leave the keys where they are. The last takes any call."""
    if pattern.mask is not None or bias is not None:
        return side_by_side
    if table is None:
        return _packed if "T" in key_axes.letters else side_by_side
    is_an_ordinary_cache = key_axes.letters == "BSH" and arrays.key_rope is None
    is_at_the_end = band.bottom_right or band == Band()
    return _paged if is_an_ordinary_cache and is_at_the_end else side_by_side


@partial(jax.jit, static_argnums=0)
def run(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    out, lse = plan.route(plan, operands)
    lse = jnp.where(lse == -jnp.inf, jnp.inf, lse)[..., None]
    return plan.out_axes.from_standard(out), lse if lse.ndim == 3 else lse.swapaxes(1, 2)


def _inputs(operands: Operands, of_queries: Callable, of_keys: Callable) -> Inputs:
    """Those two functions bring an array to the layout that the route takes."""
    arrays = operands.arrays
    query, key = of_queries(arrays.query), of_keys(arrays.key)
    if arrays.query_rope is not None:
        query = jnp.concatenate([query, of_queries(arrays.query_rope)], -1)
        key = jnp.concatenate([key, of_keys(arrays.key_rope)], -1)
    return Inputs(query, key, of_keys(arrays.value), None, arrays.learnable_sink, operands.scale)


def _packed(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    inputs = _inputs(operands, plan.query_axes.to_standard, plan.key_axes.to_standard)
    return jitted_attention(inputs, operands.pattern, plan.known, True)


def _paged(plan: Plan, operands: Operands) -> tuple[jax.Array, jax.Array]:
    inputs = _inputs(operands, plan.query_axes.to_standard, plan.key_axes.to_standard)
    pattern, table = operands.pattern, operands.table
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

    def from_pages(cache: jax.Array) -> jax.Array:
        heads_first = cache.ndim == 4
        cache = cache if heads_first else plan.key_axes.to_standard(cache)
        return sequences.from_pages(cache, operands.table, key_lengths, heads_first)[:, :keys]

    of_queries = partial(dense, plan.query_axes, query_lengths, queries)
    of_keys = partial(dense, plan.key_axes, key_lengths, keys)
    inputs = _inputs(operands, of_queries, of_keys if operands.table is None else from_pages)
    bias = None if operands.bias is None else operands.bias[..., :queries, :keys]
    mask = None if pattern.mask is None else ~pattern.mask[..., :queries, :keys].astype(bool)
    by_rows = Pattern(pattern.band, mask, row_lengths=(query_lengths, spoiled(key_lengths, is_bad)))
    out, lse = jitted_attention(inputs._replace(bias=bias), by_rows, plan.known, True)
    lse = sequences.without_padding(lse, query_lengths, -jnp.inf)

    if is_packed:
        out = sequences.to_packed(out, query_lengths, query_shape[0])
        lse = sequences.to_packed(lse, query_lengths, query_shape[0], -jnp.inf)
        is_bad = sequences.for_each_token(is_bad, query_lengths, query_shape[0])
    else:
        missing = (0, 0), (0, query_shape[1] - queries), (0, 0)
        out, lse = jnp.pad(out, (*missing, (0, 0))), jnp.pad(lse, missing, constant_values=-jnp.inf)
    return spoiled(out, is_bad), spoiled(lse, is_bad)
