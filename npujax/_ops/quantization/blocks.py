"""Blocks of an array that share a scale."""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.spoiling import spoiled

# A size for each axis, or None for all of it.
Block = tuple[int | None, ...]


def checked_block(name: str, block: Any, of: str, array: Any) -> Block:
    if not isinstance(block, list | tuple) or len(block) != array.ndim:
        raise ValueError(
            f"{name} must have a size or None for each of the {array.ndim} axes of {of}, got"
            f" {block!r}"
        )
    return tuple(None if size is None else checks.count(name, size) for size in block)


def scale_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The last block of an axis may be short."""
    pairs = zip(shape, block, strict=True)
    return tuple(1 if size is None else (length + size - 1) // size for length, size in pairs)


def largest_in_each(magnitudes: jax.Array, block: Block) -> jax.Array:
    """It is NaN for a block that holds one."""
    counts = scale_shape(magnitudes.shape, block)
    for axis, (size, count) in enumerate(zip(block, counts, strict=True)):
        before, (length, *after) = magnitudes.shape[:axis], magnitudes.shape[axis:]
        if size is None or count == 1:
            magnitudes = jnp.expand_dims(_largest(magnitudes, axis), axis)
        elif size > 1:
            widths = [(0, count * size - length if a == axis else 0) for a in range(len(block))]
            padded = jnp.pad(magnitudes, widths)
            magnitudes = _largest(padded.reshape(*before, count, size, *after), axis + 1)
    return magnitudes


def _largest(magnitudes: jax.Array, axis: int) -> jax.Array:
    # On a CPU, `max` drops a NaN from an array of 4096 values or more. A sum keeps it.
    return spoiled(magnitudes.max(axis, initial=0), jnp.isnan(magnitudes.sum(axis)))


def spread(scale: jax.Array, block: Block | None, shape: tuple[int, ...]) -> jax.Array:
    """With the rank of `shape`, and each axis as long as that one or 1. No block means it is so."""
    scale = jnp.expand_dims(scale, range(len(shape) - scale.ndim))
    for axis, size in enumerate(block or ()):
        if size not in (None, 1) and scale.shape[axis] != 1:
            repeated = jnp.repeat(scale, size, axis)
            scale = jax.lax.slice_in_dim(repeated, 0, shape[axis], axis=axis)
    return scale
