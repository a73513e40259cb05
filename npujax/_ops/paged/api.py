"""`paged_attention`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.segments import segments
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.attention import api as attention
from npujax._ops.attention.known import Known, Window, known_of
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import Pattern, band_array, key_span
from npujax._ops.paged import passes
from npujax._ops.paged.formula import SeenKeys
from npujax._ops.pages import api as pages
from npujax._ops.pages.formula import read_pages

# With more queries than this for each sequence, it pays to copy the keys out for the matrix
# products of `packed_attention`.
_FEW_QUERIES = 8


@takes_wrapped_arrays
def paged_attention(
    query: Array,
    key_pages: Array,
    value_pages: Array,
    page_table: Indices,
    key_lengths: Indices,
    query_lengths: Indices | None = None,
    *,
    scale: Number | None = None,
    is_causal: bool = False,
    local_window_size: attention.WindowSize = None,
    sink: Array | None = None,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
) -> Any:
    """`packed_attention` on the keys and values in a paged cache, aligned "bottom_right".

    So a sequence's queries are its last tokens. Key `j` of sequence `b` is row `j % page` of page
    `page_table[b, j // page]`. The other entries and rows may hold anything, even NaN. The other
    arguments are those of `npujax.attention`.

    Args:
        query: `[T, N, D]`, with the sequences' queries end to end.
        key_pages: `[P, page, K, D]`. `K` divides `N`.
        value_pages: `[P, page, K, Dv]`. All three have one dtype.
        page_table: `[B, pages]` integers. Where a traced entry that is read names no page of the
            cache, the keys and values are zeros.
        key_lengths: `[B]` counts of keys. Traced ones are cut to fit the table.
        query_lengths: `[B]` counts of queries. None means one for each sequence.

    Returns:
        `out`, which is `[T, N, Dv]`, or `(out, lse)`, with `lse` as `[T, N]`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: The shapes do not fit one another, or concrete lengths are negative or too long.
        TypeError: An array has the wrong dtype, or a static argument is traced.

    Examples:
        >>> import jax.numpy as jnp
        >>> values = jnp.arange(6.0).reshape(3, 2, 1, 1)
        >>> print(paged_attention(jnp.zeros((1, 1, 1)), values, values, [[2, 0]], [3]).ravel())
        [3.]
    """
    check_arrays(query, key_pages=key_pages, value_pages=value_pages)
    key_lengths = checks.naturals("key_lengths", key_lengths)
    checks.rank("key_lengths", key_lengths, "B")
    if query_lengths is None:
        why = "one for each query, since query_lengths is None"
        checks.shape("key_lengths", key_lengths, query.shape[:1], why, query=query)
    else:
        query_lengths = checks.lengths("query_lengths", query_lengths, query.shape[0], "query")
        checks.shape("query_lengths", query_lengths, key_lengths.shape, "that of key_lengths")
    names = pages.TableNames("page_table", "key_pages", "key_lengths")
    table = pages.checked_table(names, page_table, key_pages.shape[:2], key_lengths)
    inputs = attention.checked_inputs(query, key_pages, value_pages, None, sink, scale)
    band = attention.checked_band(is_causal, local_window_size, "bottom_right")
    pattern = Pattern(band_array(band), None, query_lengths, key_lengths)
    with_lse = checks.flag("return_residual", return_residual)
    known = known_of(Window(), inputs.scale, logits_soft_cap)
    return jitted_paged_attention(inputs, table, pattern, known, with_lse)


def check_arrays(query: Any, **caches: Any) -> None:
    """The keys' pages and the values', under the caller's names."""
    checks.floats(query=query, **caches)
    checks.rank("query", query, "T", "N", "D")
    for name, cache in caches.items():
        pages.check_pages(name, cache)
        checks.same_dtype(name, cache, "query", query)
    (key_name, keys), (value_name, values) = caches.items()
    *slots, key_heads, _ = keys.shape
    _, heads, width = query.shape
    checks.shape(key_name, keys, (*slots, key_heads, width), "", query=query)
    checks.shape(value_name, values, (*slots, key_heads, values.shape[3]), "", **{key_name: keys})
    if key_heads == 0 or heads % key_heads != 0:
        raise ValueError(f"the {key_heads} heads of {key_name} must divide the {heads} of query")


@partial(jax.jit, static_argnums=(3, 4))
def jitted_paged_attention(
    inputs: Inputs, table: jax.Array, pattern: Pattern, known: Known, with_lse: bool
) -> Any:
    tokens, sequences = inputs.query.shape[0], table.shape[0]
    has_keys = 0 not in (*table.shape, *inputs.key.shape, *inputs.value.shape)
    are_few = checks.is_static(tokens, sequences) and tokens <= _FEW_QUERIES * sequences
    is_decoding = has_keys and (pattern.query_lengths is None or are_few)

    def attend(inputs: Inputs, table: jax.Array, pattern: Pattern) -> Any:
        room = table.shape[1] * inputs.key.shape[1]
        pattern = pattern._replace(key_lengths=jnp.clip(pattern.key_lengths, 0, room))
        if is_decoding:
            seen = vary_alike(_seen_keys(table, pattern, tokens))
            return passes.decode(inputs, seen, soft_cap=known.soft_cap)
        return _from_copies(inputs, table, pattern, known, sequences * room)

    per_query = PartitionSpec(*spec_of(inputs.query)[:2])
    arguments = vary_alike((inputs, table, pattern))
    out, lse = automatically_sharded(attend, (per_query, per_query), *arguments)
    return (out, lse) if with_lse else out


def _seen_keys(table: jax.Array, pattern: Pattern, tokens: Any) -> SeenKeys:
    token = jnp.arange(tokens, dtype=jnp.int32)
    if pattern.query_lengths is None:
        begin, end = key_span(pattern.band, 0, 1, pattern.key_lengths)
        return SeenKeys(table, token, begin, end)
    queries = segments(pattern.query_lengths, tokens)
    found = queries.of(token)
    sequence = jnp.minimum(found, table.shape[0] - 1)
    key_count = jnp.where(found == sequence, pattern.key_lengths[sequence], 0)
    row = token - queries.starts[sequence]
    begin, end = key_span(pattern.band, row, queries.lengths[sequence], key_count)
    return SeenKeys(table, sequence, begin, end)


def _from_copies(
    inputs: Inputs, table: jax.Array, pattern: Pattern, known: Known, size: Any
) -> Any:
    lengths = pattern.key_lengths
    key, value = (
        read_pages(p, table, lengths, 0 * lengths, size) for p in (inputs.key, inputs.value)
    )
    if pattern.query_lengths is None:
        pattern = pattern._replace(query_lengths=jnp.ones_like(lengths))
    arguments = vary_alike((inputs._replace(key=key, value=value), pattern))
    return attention.jitted_attention(*arguments, known, True)
