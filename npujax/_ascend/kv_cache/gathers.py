"""Ascend's operators that read whole sequences from a cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from npujax._ascend.common import out
from npujax._ascend.common.ascend_checks import are_both_given, between_starts
from npujax._ascend.common.description import NO_BACKWARD, Execution, Operator, Schema, adapted
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.kv_cache import in_place
from npujax._ascend.kv_cache.caches import TILED, check_rows_of_cache
from npujax._core import checks
from npujax._ops.kv_cache.pages import TableNames, check_pages, checked_table, jitted_read_pages


class _Names(NamedTuple):
    """An operator's own."""

    table: str
    lengths: str
    offsets: str
    cumsum: str


_GATHERS = _Names("block_tables", "seq_lens", "seq_offset", "is_seq_lens_cumsum")
_LOADS = _Names("block_table", "context_lens", "seq_starts", "cumsum")


@ascend_operator
def npu_gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Written,
    value: Written,
    *,
    seq_offset: Tensor | None = None,
    is_seq_lens_cumsum: bool = False,
) -> tuple[Written, Written]:
    """Reads several sequences from two caches, end to end and then zeros, into `key` and `value`.

    In JAX: `npujax.read_pages`.

    Args:
        key_cache: `[P, page, K, D]`.
        value_cache: `[P, page, K, Dv]`.
        block_tables: `[B, pages]` integers.
        seq_lens: `[B]` counts.
        key: `[T, K, D]`, in its cache's dtype.
        value: `[T, K, Dv]`, in its cache's dtype.
        seq_offset: `[B]` counts of tokens. Only **whole pages** are skipped: `seq_offset // page`.
        is_seq_lens_cumsum: `seq_lens` has `B + 1` running totals, which start with 0.

    Returns:
        `(key, value)`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape is wrong, or concrete lengths do not fit.
        TypeError: A dtype is wrong.
        NotImplementedError: Caches with five axes or in format 29, and a `key` with four axes.

    Examples:
        >>> import numpy as np
        >>> cache, key, value = np.arange(4.0).reshape(2, 2, 1, 1), *np.zeros((2, 3, 1, 1))
        >>> _ = npu_gather_pa_kv_cache(cache, cache, [[1, 0]], [3], key, value)
        >>> print(key.ravel())
        [2. 3. 0.]
    """
    lengths = _lengths(_GATHERS, seq_lens, is_seq_lens_cumsum)
    caches, targets = read(key_cache, value_cache), {"key": key, "value": value}
    return _gather(_GATHERS, caches, block_tables, seq_offset, lengths, targets)


@ascend_operator
def npu_paged_cache_load(
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    *,
    seq_starts: Tensor | None = None,
    cumsum: bool = False,
    key: Written | None = None,
    value: Written | None = None,
) -> tuple[Written, Written]:
    """`npu_gather_pa_kv_cache` under ATB's names. The stand-in has it in `torch_npu.atb`.

    In JAX: `npujax.read_pages`. The other arguments are those of
    `npujax.compat.npu_gather_pa_kv_cache`.

    Args:
        block_table: That operator's `block_tables`.
        context_lens: Its `seq_lens`.
        seq_starts: Its `seq_offset`.
        cumsum: Its `is_seq_lens_cumsum`.
        key: Without it and `value`, the results are new arrays with a row for each token. Then the
            lengths must not be traced.

    Returns:
        `(key, value)`.

    Raises:
        IndexError: A concrete entry of the table that is read names no page of the cache.
        ValueError: A shape is wrong, or concrete lengths do not fit.
        TypeError: A dtype is wrong.
        NotImplementedError: Caches with five axes or in format 29.

    Examples:
        >>> import numpy as np
        >>> cache = np.arange(4.0).reshape(2, 2, 1, 1)
        >>> print(npu_paged_cache_load(cache, cache, [[1, 0]], [3])[0].ravel())
        [2. 3. 0.]
    """
    lengths, caches = _lengths(_LOADS, context_lens, cumsum), read(key_cache, value_cache)
    targets: dict[str, Any] = {"key": key, "value": value}
    if not are_both_given(**targets):
        if checks.is_traced(lengths):
            raise TypeError("with traced context_lens, key and value must give the results' size")
        for name, cache in zip(targets, caches, strict=True):
            check_pages(f"{name}_cache", cache)
            targets[name] = jax.ShapeDtypeStruct(
                (int(lengths.sum()), *cache.shape[2:]), cache.dtype
            )
    return _gather(_LOADS, caches, block_table, seq_starts, lengths, targets)


def _lengths(names: _Names, given: Any, is_cumulative: Any) -> Any:
    (given,) = read(given)
    if checks.flag(names.cumsum, is_cumulative):
        return between_starts(names.lengths, given)
    lengths = checks.naturals(names.lengths, given)
    checks.rank(names.lengths, lengths, "B")
    return lengths


def _gather(
    names: _Names,
    caches: list[Any],
    table: Any,
    offsets: Any,
    lengths: Any,
    targets: dict[str, Any],
) -> tuple[Written, Written]:
    out.check_writable(**targets)
    table, offsets = read(table, offsets)
    if offsets is not None:
        offsets = checks.naturals(names.offsets, offsets)
        checks.shape(names.offsets, offsets, lengths.shape, "one for each sequence")

    def gathered(name: str, cache: Any) -> jax.Array:
        rows, cache_name = in_place.described(name, targets[name]), f"{name}_cache"
        checks.arrays(**{cache_name: cache})
        check_rows_of_cache(name, rows, cache_name, cache)
        checks.shape(name, rows, (len(rows), *cache.shape[2:]), "", **{cache_name: cache})
        checks.lengths(names.lengths, lengths, len(rows), name)
        first_page = None if offsets is None else offsets // max(cache.shape[1], 1)
        in_errors = TableNames(names.table, cache_name, names.lengths)
        pages = checked_table(in_errors, table, cache.shape[:2], lengths, first_page)
        return jitted_read_pages(cache, pages, lengths, first_page, len(rows))

    new_key, new_value = out.write(targets, list(map(gathered, targets, caches)))
    return new_key, new_value


def _refuse_tiles(key_cache: int, value_cache: int) -> dict[str, Any]:
    if TILED in (key_cache, value_cache):
        raise NotImplementedError("gathering from a cache in format 29 is not implemented")
    return {}


def _new_targets(
    key_cache: Any, value_cache: Any, context_lens: Any, cumsum: bool, key: Any, value: Any
) -> dict[str, Any]:
    if (key is None) != (value is None):
        raise RuntimeError("key and value must both be given, or neither")
    if key is not None:
        return {}
    rows = max(int((context_lens[-1:] if cumsum else context_lens).sum()), 0)
    caches = {"key": key_cache, "value": value_cache}
    return {name: cache.new_empty(rows, *cache.shape[2:]) for name, cache in caches.items()}


def _padding(key: Any) -> Padding:
    return by_token(key.shape[:1], arguments=["key", "value"], results=[])


def _operator(function: Any, names: _Names, schema: Schema, **options: Any) -> Operator:
    def check(key: Any, lengths: np.ndarray, cumsum: bool) -> None:
        checks.lengths(names.lengths, _lengths(names, lengths, cumsum), len(key), "key")

    own_check = adapted(check, lengths=names.lengths, cumsum=names.cumsum)
    execution = Execution(_padding, check=own_check, from_formats=_refuse_tiles, **options)
    return Operator(function, schema, execution=execution, autograd=NO_BACKWARD)


_LOAD_SCHEMA = Schema(
    types={"key": "Tensor(a!)?", "value": "Tensor(b!)?"}, overloads={"out": {}}, namespace="atb"
)
OPERATORS = [
    _operator(npu_gather_pa_kv_cache, _GATHERS, Schema(returns_written=False)),
    _operator(npu_paged_cache_load, _LOADS, _LOAD_SCHEMA, new_targets=_new_targets),
]
