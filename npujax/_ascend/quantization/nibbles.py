"""Ascend's four bits: value `8 * j + i` of an axis is bits `4 * i` to `4 * i + 3` of int32 `j`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._ops.quantization import api, formula
from npujax._ops.quantization.blocks import Block, largest_in_each

PER_WORD = 8
_LEAST, _MOST = -8, 7
_SHIFTS = 4 * np.arange(PER_WORD, dtype=np.int32)


def require_whole_words(name: str, array: Any) -> None:
    if array.ndim == 0 or array.shape[-1] % PER_WORD != 0:
        raise ValueError(
            f"to be packed in 4 bits, {name} needs a last axis that is a multiple of {PER_WORD},"
            f" got {array.shape}"
        )


@jax.jit
def packed(values: jax.Array) -> jax.Array:
    """The low four bits of each integer, along the last axis."""
    words = values.reshape(*values.shape[:-1], values.shape[-1] // PER_WORD, PER_WORD)
    shifts = jnp.broadcast_to(_SHIFTS, words.shape)
    return ((words.astype(jnp.int32) & 0xF) << shifts).sum(-1, dtype=jnp.int32)


def clamped_and_packed(values: jax.Array) -> jax.Array:
    return packed(jnp.clip(values, _LEAST, _MOST))


@partial(jax.jit, static_argnums=1)
def unpacked(words: jax.Array, axis: int = -1) -> jax.Array:
    """As int8, with that axis eight times as long."""
    axis %= words.ndim
    repeated = jnp.repeat(words, PER_WORD, axis)
    place = jax.lax.broadcasted_iota(jnp.int32, repeated.shape, axis) % PER_WORD
    # The first shift puts a value's sign at the top, and the second spreads it.
    return ((repeated << (28 - 4 * place)) >> 28).astype(jnp.int8)


def quantize(x: jax.Array, block: Block) -> tuple[jax.Array, jax.Array]:
    """As `npujax.quantize` does, to a largest value of 7, and packed."""
    largest = largest_in_each(jnp.abs(x.astype(checks.compute_dtype(x))), block)
    scale = formula.divide(largest, jnp.array(_MOST, largest.dtype))
    q, scale = api.quantize(x, jnp.int8, block=block, scale=scale)
    return clamped_and_packed(q), scale


def _packed_axis(name: str, weight: Any, inner: int) -> int:
    """A card tells `[K, N / 8]` from a transposed `[K / 8, N]` by its strides, and we by `K`."""
    if weight.shape[-2] == inner:
        return -1
    if weight.shape[-2] * PER_WORD == inner:
        return -2
    raise ValueError(
        f"{name} of int32 packs 4 bits, and must be [K, N / 8] or [K / 8, N] with a K of {inner},"
        f" got {weight.shape}"
    )


def as_weight(name: str, weight: Any, inner: int) -> Any:
    """`[..., K, N]`, where `inner` is `K`. A weight that is not int32 stays as it is."""
    if weight.dtype != np.int32:
        return weight
    return unpacked(weight, _packed_axis(name, weight, inner))


def weight_shape(name: str, weight: Any, inner: int) -> tuple[int, ...]:
    """That of `as_weight`."""
    shape = list(weight.shape)
    if weight.dtype == np.int32:
        shape[_packed_axis(name, weight, inner)] *= PER_WORD
    return tuple(shape)
