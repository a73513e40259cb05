"""The indexer and sparse attention as Ascend has them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import are_both_given, out_of_scope, require_mode
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    CardRules,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.sparse import sides
from npujax._ascend.sparse.sides import Side
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.attention.known import Known, Window, known_of
from npujax._ops.attention.operands import Inputs
from npujax._ops.sparse import formula

_NO_WINDOW = 2**63 - 1


@ascend_operator
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _NO_WINDOW,
    next_tokens: int = _NO_WINDOW,
    return_value: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Picks each query's best keys.

    In JAX: `npujax.index_top_k`.

    Args:
        query: In `layout_query`.
        key: In `layout_key`, with one head.
        weights: In the shape of `query` without `D`.
        actual_seq_lengths_query: `[B]` counts. Under `TND` they are required, and **cumulative**.
        actual_seq_lengths_key: The same for the keys. A cache requires them too, and plain.
        block_table: `[B, pages]` integers, for a cache.
        layout_query: "BSND" or "TND".
        layout_key: One of those, or "PA_BSND" for a cache of `[P, page, 1, D]`.
        sparse_count: How many keys to pick.
        sparse_mode: 3 is causal, and 0 is not.
        return_value: Whether `values` is wanted. Without it `values` is empty.

    Returns:
        `(indices, values)`, as `[B, Sq, 1, sparse_count]` or `[T, 1, sparse_count]`. The indices
        count within their sequence, best first, and end in -1. The values are their scores, in the
        dtype of `query`, and end in `-inf`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Another `pre_tokens` or `next_tokens`.

    Examples:
        >>> import jax.numpy as jnp
        >>> query, keys = jnp.ones((1, 1, 1, 1)), jnp.array([1.0, 3.0]).reshape(1, 2, 1, 1)
        >>> print(npu_lightning_indexer(query, keys, query[0], sparse_count=3)[0].ravel())
        [ 1  0 -1]
    """
    is_causal = _is_causal(sparse_mode, pre_tokens, next_tokens)
    query, key, weights, query_lengths, key_lengths, table = read(
        query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table
    )
    queries = sides.of_queries(query, layout_query, query_lengths)
    keys = sides.of_keys(
        key, "layout_key", layout_key, "actual_seq_lengths_key", key_lengths, table, queries
    )
    _check_beside("key", key, key, query.shape[-1], query)
    checks.floats(weights=weights)
    checks.shape("weights", weights, query.shape[:-1], "", query=query)
    count = checks.count("sparse_count", sparse_count)
    wants_values = checks.flag("return_value", return_value)
    indices, values = _index(query, key, weights, queries, keys, count, is_causal)
    return indices, values if wants_values else jnp.zeros(0, values.dtype)


def _is_causal(sparse_mode: Any, pre_tokens: Any, next_tokens: Any) -> bool:
    require_mode("pre_tokens", pre_tokens, _NO_WINDOW)
    require_mode("next_tokens", next_tokens, _NO_WINDOW)
    mode = checks.whole("sparse_mode", sparse_mode)
    if mode not in (0, 3):
        raise ValueError(f"sparse_mode must be 0 or 3, got {mode}")
    return mode == 3


def _check_beside(name: str, array: Any, rows_of: Any, width: int | None, query: Any) -> None:
    """It has the rows and heads of `rows_of`, and `query`'s dtype. A `width` of None is any."""
    checks.floats(**{name: array})
    checks.same_dtype(name, array, "query", query)
    last = array.shape[-1:] if width is None else (width,)
    checks.shape(name, array, (*rows_of.shape[:-1], *last), "to fit key", query=query)


@partial(jax.jit, static_argnums=(5, 6))
def _index(
    query: Any, key: Any, weights: Any, queries: Side, keys: Side, count: int, is_causal: bool
) -> tuple[jax.Array, jax.Array]:
    arrays = queries.dense(query), keys.dense(key), queries.dense(weights)
    counts = queries.counts, keys.counts
    indices, scores = formula.index_top_k(*arrays, counts, k=count, is_causal=is_causal)
    is_bad = queries.are_bad(query) | keys.are_bad(key)
    values = queries.restored(scores[:, :, None], query, is_bad, -jnp.inf).astype(query.dtype)
    return queries.restored(indices[:, :, None], query, is_bad, -1), values


@ascend_operator
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: Number,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _NO_WINDOW,
    next_tokens: int = _NO_WINDOW,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Attention in which each query sees only the keys that it lists, up to its first -1.

    In JAX: `npujax.sparse_attention`. The other arguments are those of
    `npujax.compat.npu_lightning_indexer`.

    Args:
        value: Like `key`, but of any width.
        sparse_indices: As the indexer gives them. One past a sequence's last key is skipped.
        scale_value: The logits' factor.
        actual_seq_lengths_kv: The indexer's `actual_seq_lengths_key`.
        query_rope: In `query`'s layout. It is joined to each of its heads.
        key_rope: The same for `key`.
        layout_kv: The indexer's `layout_key`.
        attention_mode: It must be **2**, despite its default.
        return_softmax_lse: Whether the last two results are wanted. Without it they are empty.

    Returns:
        `(out, softmax_max, softmax_sum)`. The last two are float32 `[B, 1, Sq, N]` or `[1, T, N]`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: Another `pre_tokens`, `next_tokens` or `sparse_block_size`, `sinks`,
            and in the stand-in a gradient through a cache.

    Examples:
        >>> import jax.numpy as jnp
        >>> query, values = jnp.zeros((1, 1, 1, 1)), jnp.array([1.0, 2.0, 5.0]).reshape(1, 3, 1, 1)
        >>> arguments = query, values, values, [[[[2, 0, -1]]]], 1.0
        >>> print(npu_sparse_flash_attention(*arguments, attention_mode=2)[0].ravel())
        [3.]
    """
    out_of_scope(sinks=sinks)
    require_mode("sparse_block_size", sparse_block_size, 1)
    if checks.whole("attention_mode", attention_mode) != 2:
        raise ValueError(f"attention_mode must be 2, despite its default, got {attention_mode}")
    is_causal = _is_causal(sparse_mode, pre_tokens, next_tokens)
    query, key, value, indices, *ropes = read(
        query, key, value, sparse_indices, query_rope, key_rope
    )
    query_lengths, key_lengths, table = read(
        actual_seq_lengths_query, actual_seq_lengths_kv, block_table
    )
    queries = sides.of_queries(query, layout_query, query_lengths)
    keys = sides.of_keys(
        key, "layout_kv", layout_kv, "actual_seq_lengths_kv", key_lengths, table, queries
    )
    _check_beside("key", key, key, query.shape[-1], query)
    _check_beside("value", value, key, None, query)
    query_parts, key_parts = _with_ropes(query, key, *ropes)
    indices = checks.as_int32(checks.integers("sparse_indices", indices))
    expected = *query.shape[:-2], 1, *(indices.shape[-1:] or (1,))
    checks.shape("sparse_indices", indices, expected, "as the indexer gives them", query=query)

    scale = checks.narrow(checks.number("scale_value", scale_value), checks.compute_dtype(query))
    wants_statistics = checks.flag("return_softmax_lse", return_softmax_lse)
    options = known_of(Window(), scale), is_causal, wants_statistics
    return _attend(query_parts, key_parts, value, indices, scale, queries, keys, *options)


def _with_ropes(query: Any, key: Any, query_rope: Any, key_rope: Any) -> tuple[list, list]:
    if not are_both_given(query_rope=query_rope, key_rope=key_rope):
        return [query], [key]
    _check_beside("query_rope", query_rope, query, None, query)
    _check_beside("key_rope", key_rope, key, query_rope.shape[-1], query)
    return [query, query_rope], [key, key_rope]


@partial(jax.jit, static_argnums=(7, 8, 9))
def _attend(
    query_parts: list[jax.Array],
    key_parts: list[jax.Array],
    value: jax.Array,
    indices: jax.Array,
    scale: jax.Array,
    queries: Side,
    keys: Side,
    known: Known,
    is_causal: bool,
    wants_statistics: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    query = jnp.concatenate([queries.dense(part) for part in query_parts], -1)
    key = jnp.concatenate([keys.dense(part) for part in key_parts], -1)
    inputs = Inputs(query, key, keys.dense(value), None, None, scale)
    counts = queries.counts, keys.counts
    lists = queries.dense(indices)[:, :, 0]
    out, largest, total, _ = formula.sparse_attention(
        inputs, lists, counts, known, is_causal=is_causal, wants_true_largest=wants_statistics
    )
    is_bad = queries.are_bad(query_parts[0]) | keys.are_bad(value)
    out = queries.restored(out, query_parts[0], is_bad)
    if not wants_statistics:
        return out, jnp.zeros(0, jnp.float32), jnp.zeros(0, jnp.float32)

    total = jnp.where(total == 0, jnp.finfo(total.dtype).max, total)  # As in fused attention.
    largest, total = (
        queries.restored(a, query_parts[0], is_bad)[..., None, :, :] for a in (largest, total)
    )
    return out, largest, total


def _common_limits(query: Any, key: Any, width: int) -> None:
    card.halves(query=query)
    card.not_empty(query, "query")
    card.not_empty(key, "key")
    card.ranks(3, 4, query=query)
    card.require(query.shape[-1] == width, f"D must be {width}", query.shape[-1])


def _indexer_limits(
    query: Any,
    key: Any,
    actual_seq_lengths_query: Any,
    actual_seq_lengths_key: Any,
    block_table: Any,
) -> None:
    """`query` is float16 or bfloat16, the integers are int32, nothing is empty, and `D` is 128."""
    _common_limits(query, key, 128)
    card.dtypes(
        "int32",
        actual_seq_lengths_query=actual_seq_lengths_query,
        actual_seq_lengths_key=actual_seq_lengths_key,
        block_table=block_table,
    )


def _attention_limits(
    query: Any,
    key: Any,
    query_rope: Any,
    sparse_indices: Any,
    block_table: Any,
    actual_seq_lengths_query: Any,
    actual_seq_lengths_kv: Any,
) -> None:
    """`query` is float16 or bfloat16, the integers are int32, nothing is empty, and `D` is 512,
    with ropes of 64.
    """
    _common_limits(query, key, 512)
    card.dtypes(
        "int32",
        sparse_indices=sparse_indices,
        block_table=block_table,
        actual_seq_lengths_query=actual_seq_lengths_query,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
    )
    rope = None if query_rope is None else tuple(query_rope.shape[-1:])
    card.require(rope == (64,), "query_rope must have a width of 64", rope)


def _no_gradient_through_pages(block_table: Any) -> Iterator[str]:
    if block_table is not None:
        raise NotImplementedError("a gradient through a block_table is not implemented")
    return iter(())


OPERATORS = [
    Operator(
        npu_lightning_indexer,
        Schema(["indices", "values"]),
        CardRules(_indexer_limits, backward_warnings=_no_gradient_through_pages),
    ),
    Operator(
        npu_sparse_flash_attention,
        Schema(["out", "softmax_max", "softmax_sum"]),
        CardRules(_attention_limits, backward_warnings=_no_gradient_through_pages),
        autograd=FIRST_RESULT_ONLY,
    ),
]
