"""`paged_attention`."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, Unpack, overload

import jax
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.attention import api as attention
from npujax._ops.attention.known import Known, Window, known_of
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.options import PagedOptions, WindowSize, WithLse
from npujax._ops.attention.spans import Pattern, band_array
from npujax._ops.kv_cache import int8_pages, pages, passes


@overload
def paged_attention(
    query: Array,
    key_pages: Array,
    value_pages: Array,
    page_table: Indices,
    key_lengths: Indices,
    query_lengths: Indices | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> jax.Array: ...
@overload
def paged_attention(
    query: Array,
    key_pages: Array,
    value_pages: Array,
    page_table: Indices,
    key_lengths: Indices,
    query_lengths: Indices | None = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[PagedOptions],
) -> WithLse: ...
@overload
def paged_attention(
    query: Array,
    key_pages: Array,
    value_pages: Array,
    page_table: Indices,
    key_lengths: Indices,
    query_lengths: Indices | None = None,
    *,
    return_residual: bool,
    **options: Unpack[PagedOptions],
) -> jax.Array | WithLse: ...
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
    local_window_size: WindowSize = None,
    sink: Array | None = None,
    return_residual: bool = False,
    logits_soft_cap: float | None = None,
    key_scale: Array | Number | None = None,
    value_scale: Array | Number | None = None,
    key_offset: Array | Number | None = None,
    value_offset: Array | Number | None = None,
) -> jax.Array | WithLse:
    """`packed_attention` on the keys and values in a paged cache, aligned "bottom_right".

    So a sequence's queries are its last tokens. Key `j` of sequence `b` is row `j % page` of page
    `page_table[b, j // page]`. The other entries and rows may hold anything, even NaN. The other
    arguments are those of `npujax.attention`.

    Args:
        query: `[T, N, D]`, with the sequences' queries end to end.
        key_pages: `[P, page, K, D]`. `K` divides `N`.
        value_pages: `[P, page, K, Dv]`. Both have the dtype of `query`, or both are int8.
        page_table: `[B, pages]` integers. A traced entry that names no page of the cache gives
            NaN for the queries that see it.
        key_lengths: `[B]` counts of keys. A traced one that does not fit makes its sequence NaN.
        query_lengths: `[B]` counts of queries. None means one for each sequence.
        key_scale: For int8 pages, whose keys are `(key_pages + key_offset) * key_scale`. It
            broadcasts against them: it is `[K, D]` for each channel, or `[P, page, K, 1]` for each
            token and head. Only the rows that are read are widened.
        value_scale: The same for the values.
        key_offset: It broadcasts in the same way. None means 0.
        value_offset: The same for the values.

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
    check_arrays(query, takes_int8=True, key_pages=key_pages, value_pages=value_pages)
    keys = int8_pages.checked("key", key_pages, key_scale, key_offset)
    values = int8_pages.checked("value", value_pages, value_scale, value_offset)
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
    inputs = attention.checked_inputs(query, keys, values, None, sink, scale)
    band = attention.checked_band(is_causal, local_window_size, "bottom_right")
    pattern = Pattern(band_array(band), None, query_lengths, key_lengths)
    with_lse = checks.flag("return_residual", return_residual)
    known = known_of(Window(), inputs.scale, logits_soft_cap)
    return jitted_paged_attention(inputs, table, pattern, known, with_lse)


def check_arrays(query: Any, takes_int8: bool = False, **caches: Any) -> None:
    """The keys' pages and the values', under the caller's names."""
    checks.floats(query=query)
    checks.rank("query", query, "T", "N", "D")
    for name, cache in caches.items():
        pages.check_pages(name, cache)
    (key_name, keys), (value_name, values) = caches.items()
    if takes_int8 and keys.dtype == np.int8:
        checks.same_dtype(value_name, values, key_name, keys)
    else:
        checks.floats(**caches)
        for name, cache in caches.items():
            checks.same_dtype(name, cache, "query", query)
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
    per_query = PartitionSpec(*spec_of(inputs.query)[:2])
    arguments = vary_alike((inputs, table, pattern))
    attend = partial(_attend, known)
    if isinstance(inputs.key, int8_pages.Int8Pages):
        attend = partial(passes.forward_on_int8, known=known)
    out, lse = automatically_sharded(attend, (per_query, per_query), *arguments)
    return (out, lse) if with_lse else out


def _forward(known: Known, inputs: Inputs, table: jax.Array, pattern: Pattern) -> Any:
    return passes.forward(inputs, table, pattern, known=known)


def _forward_and_save(known: Known, *arguments: Any) -> tuple[Any, Any]:
    return _forward(known, *arguments), arguments


def _pullback(known: Known, arguments: Any, grads: Any) -> tuple[Inputs, None, None]:
    return passes.backward(*arguments, *grads, known=known), None, None


_attend = with_gradient_rule(_forward, _forward_and_save, _pullback, static_count=1)
