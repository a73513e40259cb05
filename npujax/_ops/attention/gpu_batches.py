"""Keeps a library's batch to what its kernels take, counting the axes that `vmap` adds."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from npujax._dispatch.gpu import DeclinedError

_LARGEST_BATCH = 65535  # It is one side of a CUDA grid.


@custom_vmap
def _alike(arrays: list[Any], mask: jax.Array | None) -> tuple[list[Any], Any]:
    if _batch_of(arrays[0]) > _LARGEST_BATCH:
        raise DeclinedError(f"takes a batch of at most {_LARGEST_BATCH}, with the axes of vmap")
    return arrays, mask


@_alike.def_vmap
def _with_the_new_axis(size: int, are_mapped: Any, arrays: list[Any], mask: Any) -> Any:
    def mapped(array: jax.Array, is_mapped: bool) -> jax.Array:
        return array if is_mapped else jnp.broadcast_to(array, (size, *array.shape))

    arrays_are_mapped, mask_is_mapped = are_mapped
    arrays = jax.tree.map(mapped, arrays, arrays_are_mapped)
    is_shared = mask is None or (not mask_is_mapped and _batch_of(mask) == 1)
    if not is_shared:
        mask = mapped(mask, mask_is_mapped)
        query = arrays[0]
        if (_batch_of(mask), mask.shape[-3]) != (_batch_of(query), query.shape[-2]):
            raise DeclinedError("takes under vmap a mask for all rows, or for each row and head")
    now_mapped = jax.tree.map(lambda _: True, arrays), None if mask is None else not is_shared
    return _alike(arrays, mask), now_mapped


def mapped_alike(arrays: list[Any], mask: jax.Array | None = None) -> tuple[list[Any], Any]:
    """The same arrays and mask. A `vmap` that maps any of them maps them all.

    A library merges the mapped axes into its batch, and takes it for granted that they agree. Only
    a mask that every row shares stays as it is. The query comes first in `arrays`.
    """
    return _alike(arrays, mask)


def _batch_of(array: jax.Array) -> int:
    return math.prod(array.shape[:-3])
