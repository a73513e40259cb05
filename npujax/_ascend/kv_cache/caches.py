"""Ascend's operators that write a cache. Each returns the arrays that it wrote."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import out_of_scope
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.out import Tensor, Written, ascend_operator, read
from npujax._ascend.kv_cache import in_place
from npujax._ascend.kv_cache.in_place import Rows
from npujax._core import checks
from npujax._ops.kv_cache.pages import check_pages, checked_slots

_TILE_BYTES = 32


@ascend_operator
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Written, value_cache: Written, slot_indices: Tensor
) -> tuple[Written, Written]:
    """Writes each token's key and value into its slot of two caches.

    In JAX: `npujax.write_pages`.

    Args:
        key: `[T, K, D]`.
        value: `[T, K, Dv]`.
        key_cache: `[P, page, K, D]`, in the dtype of `key`.
        value_cache: `[P, page, K, Dv]`, in the dtype of `value`.
        slot_indices: `[T]` integers. A negative one is skipped.

    Returns:
        `(key_cache, value_cache)`.

    Raises:
        IndexError: A concrete slot is past the end of the cache.
        ValueError: A shape is wrong, or a cache is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> keys, values, row = np.zeros((1, 2, 1, 1)), np.zeros((1, 2, 1, 1)), np.ones((1, 1, 1))
        >>> _ = _npu_reshape_and_cache(row, 2 * row, keys, values, [1])
        >>> print(keys.ravel(), values.ravel())
        [0. 1.] [0. 2.]
    """
    return write_both(key, value, key_cache, value_cache, "slot_indices", slot_indices, False)


@ascend_operator
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Written,
    value_cache: Written,
    slot_mapping: Tensor,
    *,
    compress_lens: None = None,
    compress_seq_offsets: None = None,
    seq_lens: None = None,
    cache_mode: str | None = "PA_NZ",
) -> tuple[Written, Written]:
    """Writes each token's key and value into its slot of two caches, which may be tiled.

    In JAX: `npujax.write_pages`. The other arguments are those of
    `npujax.compat._npu_reshape_and_cache`.

    Args:
        slot_mapping: `[T]` integers. A negative one is skipped.
        cache_mode: "Norm" or None for caches of `[P, page, K, D]`. With the **default** a cache is
            `[P, K * D / w, page, w]`, where `w` values fill 32 bytes. Then value `e` of slot `n`
            goes to `[n // page, e // w, n % page, e % w]`. Its second axis may be split, as
            `[P, K, D / w, page, w]`.

    Returns:
        `(key_cache, value_cache)`.

    Raises:
        IndexError: A concrete slot is past the end of the cache.
        ValueError: A shape or an option is wrong, or a cache is read-only.
        TypeError: A dtype is wrong.
        NotImplementedError: A `key` with four axes, `compress_lens`, `compress_seq_offsets`,
            `seq_lens`.

    Examples:
        >>> import numpy as np
        >>> keys, values, row = np.zeros((1, 2, 1, 1)), np.zeros((1, 2, 1, 1)), np.ones((1, 1, 1))
        >>> _ = npu_scatter_pa_kv_cache(row, row, keys, values, [1], cache_mode="Norm")
        >>> print(keys.ravel())
        [0. 1.]
    """
    out_of_scope(
        compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens
    )
    mode = checks.choice(
        "cache_mode", "Norm" if cache_mode is None else cache_mode, "Norm", "PA_NZ"
    )
    is_tiled = mode == "PA_NZ"
    return write_both(key, value, key_cache, value_cache, "slot_mapping", slot_mapping, is_tiled)


def write_both(
    key: Any,
    value: Any,
    key_cache: Written,
    value_cache: Written,
    slots_name: str,
    slots: Any,
    is_tiled: bool,
) -> tuple[Written, Written]:
    key, value, slots = read(key, value, slots)
    keys, values = in_place.write(
        key_cache=_rows("key", key, key_cache, slots_name, slots, is_tiled),
        value_cache=_rows("value", value, value_cache, slots_name, slots, is_tiled),
    )
    return keys, values


def _rows(
    name: str, rows: Any, target: Written, slots_name: str, slots: Any, is_tiled: bool
) -> Rows:
    cache_name = f"{name}_cache"
    cache = in_place.described(cache_name, target)
    is_split = is_tiled and cache.ndim == 5
    check_rows_of_cache(name, rows, cache_name, cache, is_split)
    if is_tiled:
        width, row_size = _TILE_BYTES // rows.dtype.itemsize, math.prod(rows.shape[1:])
        if (rows.shape[2] if is_split else row_size) % width != 0:
            raise ValueError(
                f"for a tiled cache, a row of {name} must hold a multiple of {width} values, got"
                f" shape {rows.shape}"
            )
        count, page_size = cache.shape[0], cache.shape[-2]
        tiles = (rows.shape[1], rows.shape[2] // width) if is_split else (row_size // width,)
        expected, why = (count, *tiles, page_size, width), "tiled: [P, K * D / w, page, w]"
    else:
        count, page_size, _, _ = cache.shape
        expected, why = (count, page_size, *rows.shape[1:]), "[P, page, K, D]"
    checks.shape(cache_name, cache, expected, why, **{name: rows})
    slots = checked_slots(slots_name, slots, cache_name, count * page_size)
    checks.shape(slots_name, slots, rows.shape[:1], "[T]", **{name: rows})
    return in_place.in_tiles(target, slots, rows) if is_tiled else Rows(target, slots, rows)


def check_rows_of_cache(
    name: str, rows: Any, cache_name: str, cache: Any, is_split: bool = False
) -> None:
    checks.arrays(**{name: rows})
    if rows.ndim == 4:
        raise NotImplementedError(f"a {name} with four axes is not implemented")
    if not is_split:
        if cache.ndim == 5:
            raise NotImplementedError(f"a {cache_name} with five axes is not implemented here")
        check_pages(cache_name, cache)
    checks.rank(name, rows, "T", "K", "D")
    checks.same_dtype(name, rows, cache_name, cache)


@ascend_operator
def npu_scatter_nd_update_(self: Written, indices: Tensor, updates: Tensor) -> Written:
    """`self[tuple(indices[i])] = updates[i]`, in place.

    In JAX: `npujax.write_pages`.

    Args:
        self: An array of any dtype.
        indices: `[..., a]` integers, with at least two axes. An index that has a negative entry is
            skipped, and so is a traced one past the end.
        updates: `[..., *self.shape[a:]]`, in the dtype of `self`.

    Returns:
        `self`.

    Raises:
        IndexError: A concrete index is past the end of its axis.
        ValueError: A shape is wrong, or `self` is read-only.
        TypeError: A dtype is wrong.

    Examples:
        >>> import numpy as np
        >>> print(npu_scatter_nd_update_(np.zeros(3), [[2], [-1]], np.array([7.0, 8.0])))
        [0. 0. 7.]
    """
    (written,) = in_place.write(self=_indexed_rows(self, *read(indices, updates)))
    return written


@ascend_operator
def npu_scatter_nd_update(self: Tensor, indices: Tensor, updates: Tensor) -> jax.Array:
    """`npu_scatter_nd_update_` on a copy.

    In JAX: `npujax.write_pages`. The other arguments are those of
    `npujax.compat.npu_scatter_nd_update_`.

    Returns:
        An array like `self`.

    Raises:
        IndexError: A concrete index is past the end of its axis.
        ValueError: A shape is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_scatter_nd_update(jnp.zeros(2), [[1]], jnp.ones(1)))
        [0. 1.]
    """
    rows = _indexed_rows(*read(self, indices, updates))
    return in_place.with_rows(rows.target, checks.as_int32(rows.places), rows.values)


def _indexed_rows(target: Written, indices: Any, updates: Any) -> Rows:
    array = in_place.described("self", target)
    indices = checks.integers("indices", indices)
    if indices.ndim < 2 or not 1 <= indices.shape[-1] <= array.ndim:
        raise ValueError(
            f"indices must have shape [..., a], with at least two axes and a from 1 to the"
            f" {array.ndim} axes of self, got {indices.shape}"
        )
    *lead, depth = indices.shape
    sizes, row_shape = array.shape[:depth], array.shape[depth:]
    checks.arrays(updates=updates)
    checks.shape("updates", updates, (*lead, *row_shape), "", indices=indices, self=array)
    checks.same_dtype("updates", updates, "self", array)

    xp = in_place.numpy_or_jax(indices)
    by_axis = xp.asarray(checks.as_int32(indices), int).reshape(-1, depth).T
    places, is_inside = 0, True
    for axis, (index, size) in enumerate(zip(by_axis, sizes, strict=True)):
        if xp is np and (last := index.max(initial=-1)) >= size:
            raise IndexError(f"indices holds {last}, but axis {axis} of self has size {size}")
        places, is_inside = places * size + index, is_inside & (index >= 0) & (index < size)
    return Rows(
        target, xp.where(is_inside, places, -1), updates.reshape(math.prod(lead), *row_shape)
    )


TILED = 29  # FRACTAL_NZ


def _slot_limits(slot_indices: Any, slot_mapping: Any) -> None:
    """The slots are int32 or int64."""
    card.dtypes("int32", "int64", slot_indices=slot_indices, slot_mapping=slot_mapping)


def _index_limits(indices: Any) -> None:
    """The indices are int32 or int64."""
    card.dtypes("int32", "int64", indices=indices)


def _is_tiled(key_cache: int, value_cache: int) -> dict[str, Any]:
    if (key_cache == TILED) != (value_cache == TILED):
        raise RuntimeError("key_cache and value_cache must both be in format 29, or neither")
    return {"is_tiled": key_cache == TILED}


def _reshape_and_cache(slot_indices: Any, **others: Any) -> Any:
    return write_both(slots_name="slot_indices", slots=slot_indices, **others)


OPERATORS = [
    Operator(
        _npu_reshape_and_cache,
        Schema(namespace="atb", returns_written=False),
        CardRules(adapted(_slot_limits, slot_mapping=None)),
        Execution(from_formats=_is_tiled, computes=_reshape_and_cache),
        NO_BACKWARD,
    ),
    Operator(
        npu_scatter_pa_kv_cache,
        Schema(returns_written=False),
        CardRules(adapted(_slot_limits, slot_indices=None)),
        autograd=NO_BACKWARD,
    ),
    Operator(npu_scatter_nd_update_, Schema(), CardRules(_index_limits), autograd=NO_BACKWARD),
    Operator(npu_scatter_nd_update, Schema(["y"]), CardRules(_index_limits), autograd=NO_BACKWARD),
]
