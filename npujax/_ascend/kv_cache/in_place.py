"""Writes some rows of `compat`'s arrays, in a time that does not depend on the arrays' sizes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import out
from npujax._ascend.common.out import Written
from npujax._core import checks
from npujax._core.bits import take_rows
from npujax._ops.kv_cache.pages import write_pages


class Rows(NamedTuple):
    """`values[i]` goes to place `places[i]` among the target's leading axes, unless that is -1.

    The leading axes are those that a row lacks, and places count them as if they were flattened.
    """

    target: Written
    places: Any
    values: Any


def numpy_or_jax(*arrays: Any) -> Any:
    """NumPy compiles nothing for a new size, and its integers have 64 bits."""
    return jnp if any(map(checks.is_traced, arrays)) else np


def described(name: str, target: Written) -> Any:
    """The target if it is an array, or else one of its shape and dtype that takes no memory."""
    if isinstance(target, jax.Ref | jax.ShapeDtypeStruct):
        return np.broadcast_to(np.zeros((), target.dtype), target.shape)
    checks.arrays(**{name: target})
    return target


def in_tiles(target: Written, slots: Any, values: Any) -> Rows:
    """For a cache of `[P, *tiles, page, width]`, where each slot's values span all the tiles."""
    count, *tile_axes, page_size, width = target.shape
    tiles = math.prod(tile_axes)
    xp = numpy_or_jax(slots)
    slot = xp.asarray(slots, int)[:, None]
    tile = xp.arange(tiles, dtype=int)[None, :]
    page, row = xp.divmod(slot, max(page_size, 1))
    is_in_cache = (slot >= 0) & (page < count)
    places = xp.where(is_in_cache, (page * tiles + tile) * page_size + row, -1)
    return Rows(target, places.ravel(), values.reshape(places.size, width))


def check_places(name: str, places: Any, target_name: str, count: int) -> None:
    """Concrete places must be among the target's `count` rows."""
    if checks.is_traced(places):
        return
    for place in np.asarray(places).tolist():
        if not 0 <= place < count:
            raise IndexError(f"{name} holds {place}, but {target_name} has {count} rows")


def read_rows(target: Written, places: Any) -> Any:
    """`target[places]`, where a place outside it stands for the nearest."""
    if isinstance(target, np.ndarray) and not checks.is_traced(places):
        return target[np.clip(np.asarray(places), 0, len(target) - 1)]
    return _read_rows(target, places)


@jax.jit
def _read_rows(target: Any, places: jax.Array) -> jax.Array:
    return take_rows(target[...], places)


def write(**writes: Rows) -> tuple[Written, ...]:
    """Each target that can be written, holding its new rows, and otherwise a copy that does."""
    out.check_writable(**{name: rows.target for name, rows in writes.items()})
    # All is read before anything is written: a refusal must come first, and values may be views.
    ready = [_on_host(name, rows) for name, rows in writes.items()]
    return tuple(map(_written, ready))


def _on_host(name: str, rows: Rows) -> Rows:
    if not isinstance(rows.target, np.ndarray):
        return rows
    places, values = out.to_host(name, rows.places), out.to_host(name, rows.values)
    return Rows(rows.target, places[places >= 0], values[places >= 0])


def _written(rows: Rows) -> Written:
    target, places, values = rows
    if isinstance(target, np.ndarray):
        if places.size:
            target[np.unravel_index(places, target.shape[: target.ndim - values.ndim + 1])] = values
        return target
    if isinstance(target, jax.Ref):
        jax.block_until_ready(_write_ref(target, checks.as_int32(places), values))
        return target
    return with_rows(target, checks.as_int32(places), values)


@jax.jit
def with_rows(array: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    count = math.prod(array.shape[: array.ndim - values.ndim + 1])
    width = math.prod(values.shape[1:])
    pages, rows = array.reshape(count, 1, 1, width), values.reshape(len(values), 1, width)
    return write_pages(pages, rows, places).reshape(array.shape)


@jax.jit
def _write_ref(ref: Any, places: jax.Array, values: jax.Array) -> jax.Array:
    """The result is only something to wait for, since the caller cannot wait for a `Ref`."""
    ref[...] = with_rows(ref[...], places, values)
    return places.sum()
