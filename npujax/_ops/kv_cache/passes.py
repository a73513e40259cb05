"""The passes of the paged cache, and of attention over it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._cpu import native
from npujax._cpu.native import Run
from npujax._dispatch.forms import EVERYWHERE, KERNEL_FLOATS, Form, cpu_kernel, gpu_library
from npujax._dispatch.passes import Pass
from npujax._ops.attention import gpu_adapter
from npujax._ops.attention import passes as attention
from npujax._ops.attention.core import log_sum_exp
from npujax._ops.attention.known import Known
from npujax._ops.attention.operands import Inputs, Results
from npujax._ops.attention.spans import KeySpans, Pattern
from npujax._ops.attention.tokamax import TOKAMAX
from npujax._ops.kv_cache import formula
from npujax._ops.kv_cache.int8_pages import Int8Pages
from npujax._ops.kv_cache.seen import as_packed, room_of, seen_keys
from npujax._ops.kv_cache.slots import read_pages, read_slots, slots_of, write_pages

_FEW_QUERIES = 8  # For each sequence. With more, attention's matrix products are the faster.


def _are_few(inputs: Inputs, table: jax.Array) -> bool:
    return len(inputs.query) <= _FEW_QUERIES * len(table)


def _prompt_kernel(
    run: Run, inputs: Inputs, table: jax.Array, pattern: Pattern, *, known: Known
) -> tuple[jax.Array, ...]:
    keys, spans = as_packed(inputs, table, pattern)
    pages = attention.Pages(table, keys.starts)
    results = attention.forward_kernel(
        run, _with_batch(inputs), spans, known=known, keeps_lost=False, pages=pages
    )
    return _without_batch(results)


def _with_batch(inputs: Inputs) -> Inputs:
    sink = None if inputs.sink is None else inputs.sink.astype(inputs.scale.dtype)
    return inputs._replace(query=inputs.query[None], sink=sink)


def _without_batch(results: Results) -> tuple[jax.Array, jax.Array]:
    return results.out[0], log_sum_exp(results)[0]


def _decoding_declines(
    inputs: Inputs, table: jax.Array, pattern: Pattern, *, known: Known
) -> str | None:
    too_many = f"is the slower with over {_FEW_QUERIES} queries for each sequence"
    return None if _are_few(inputs, table) else too_many


def _decoding_kernel(
    run: Run, inputs: Inputs, table: jax.Array, pattern: Pattern, *, known: Known, **by_slot: Any
) -> tuple[jax.Array, ...]:
    query, key_pages, value_pages, _, sink, scale = inputs
    tokens, heads, _ = query.shape
    count, page_size, key_heads, value_width = value_pages.shape
    arrays = {"query": query, "keys": key_pages, "values": value_pages, "sink": sink}
    arrays |= {"table": table, "scale": scale, **by_slot}
    return run(
        "paged_decode",
        inputs=arrays | seen_keys(inputs, table, pattern)._asdict(),
        results={
            "out": ShapeDtypeStruct((tokens, heads, value_width), query.dtype),
            "lse": ShapeDtypeStruct((tokens, heads), jnp.float32),
        },
        pages=count,
        page_size=page_size,
        table_width=table.shape[1],
        heads=heads,
        key_heads=key_heads,
        soft_cap=known.soft_cap or 0,
    )


def _is_by_channel(pages: Int8Pages) -> bool:
    return pages.scale.shape[:2] == (1, 1)


def _int8_declines(inputs: Any, table: jax.Array, pattern: Pattern, *, known: Known) -> str | None:
    for pages in (inputs.key, inputs.value):
        is_by_slot = pages.scale.shape[:2] == pages.shape[:2] and pages.scale.shape[3] == 1
        if pages.offset is not None or not (_is_by_channel(pages) or is_by_slot):
            return "takes scales by channel or by slot, and no offsets"
    return _decoding_declines(inputs, table, pattern, known=known)


def _int8_kernel(
    run: Run, inputs: Any, table: jax.Array, pattern: Pattern, *, known: Known
) -> tuple[jax.Array, ...]:
    """The kernel applies scales by slot. Those by channel go on the query and on the result."""
    caches = {"key_scale": inputs.key, "value_scale": inputs.value}
    by_slot = {name: None if _is_by_channel(p) else p.scale for name, p in caches.items()}

    def times_channels(per_head: jax.Array, pages: Int8Pages) -> jax.Array:
        if not _is_by_channel(pages):
            return per_head
        scale = pages.scale[0].astype(per_head.dtype)
        return per_head * scale.repeat(per_head.shape[1] // scale.shape[1], 1)

    query = times_channels(inputs.query.astype(jnp.float32), inputs.key)
    plain = inputs._replace(query=query, key=inputs.key.values, value=inputs.value.values)
    out, lse = _decoding_kernel(run, plain, table, pattern, known=known, **by_slot)
    return times_channels(out, inputs.value).astype(inputs.query.dtype), lse


def _tokamax_on_copies(
    inputs: Inputs, table: jax.Array, pattern: Pattern, *, known: Known
) -> tuple[jax.Array, jax.Array]:
    """Only keys that are seen are copied, since a library spreads a NaN to other sequences."""
    keys, spans = as_packed(inputs, table, pattern)
    size = len(table) * room_of(inputs, table)
    key = jnp.arange(size, dtype=jnp.int32)
    sequence = keys.of(key)
    slots = slots_of(inputs.key, table, sequence, key - keys.starts.at[sequence].get(mode="clip"))

    edges = jnp.zeros(size + 1, jnp.int32).at[spans.begin].add(1)
    edges = edges.at[jnp.maximum(spans.begin, spans.end)].add(-1)
    is_seen = jnp.cumsum(edges[:-1], dtype=jnp.int32) > 0
    missing_before = jnp.pad(jnp.cumsum(slots < 0, dtype=jnp.int32), (1, 0))
    sees_a_missing_key = missing_before[spans.end] > missing_before[spans.begin]
    assert spans.bad_queries is not None
    spans = spans._replace(bad_queries=sees_a_missing_key[None] | spans.bad_queries)

    key, value = (
        read_slots(pages, jnp.where(is_seen, slots, -1), 0)[None]
        for pages in (inputs.key, inputs.value)
    )
    copied = _with_batch(inputs)._replace(key=key, value=value)
    return _without_batch(
        gpu_adapter.forward(TOKAMAX, copied, spans, known=known, keeps_lost=False)
    )


def _tokamax_declines(
    inputs: Inputs, table: jax.Array, pattern: Pattern, *, known: Known
) -> str | None:
    if _are_few(inputs, table):
        return "is not given so few queries"
    if table.size > len(inputs.key):
        return "would need a copy of the keys that is larger than the cache"
    query: Any = ShapeDtypeStruct((1, *inputs.query.shape), inputs.query.dtype)
    bounds: Any = ShapeDtypeStruct(inputs.query.shape[:1], jnp.int32)
    return gpu_adapter.declines(
        TOKAMAX, inputs._replace(query=query), KeySpans(bounds, bounds), known=known
    )


def _stopping_early(its_formula: Callable[..., Any]) -> Form:
    """It is what runs without a kernel. The formula that walks on gives only the derivatives."""
    return Form("formula", EVERYWHERE, partial(its_formula, stops_early=True))


_DTYPES = *KERNEL_FLOATS, jnp.int32
forward = Pass(
    formula.paged_forward,
    [
        cpu_kernel(_decoding_kernel, _DTYPES, declines=_decoding_declines),
        cpu_kernel(_prompt_kernel, _DTYPES, name="the CPU's kernel for prompts"),
        gpu_library("tokamax", _tokamax_on_copies, _tokamax_declines),
        _stopping_early(formula.paged_forward),
    ],
    name="paged_attention",
    is_product=True,
)
# JAX differentiates this one's formula, for the query and the cache's scales.
forward_on_int8 = Pass(
    formula.paged_forward,
    [
        cpu_kernel(_int8_kernel, (*_DTYPES, jnp.int8), declines=_int8_declines),
        _stopping_early(formula.paged_forward),
    ],
    name="paged_attention on int8",
    is_product=True,
)
backward = Pass(
    formula.paged_backward,
    [_stopping_early(formula.paged_backward)],
    name="paged_attention, backward",
)


def write_kernel(run: Run, pages: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    (written,) = run(
        "write_pages",
        updates={"pages": pages},
        inputs={"rows": rows, "slots": slots},
        item_bytes=pages.dtype.itemsize,
    )
    return written


write = Pass(write_pages, [cpu_kernel(write_kernel, native.DTYPES)], name="write_pages")
read = Pass(read_pages, name="read_pages")
