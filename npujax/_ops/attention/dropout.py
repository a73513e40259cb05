"""Dropout's random stream: a hash of each weight's place in it. `scores.h` has the same hash.

So the backward pass rebuilds any block of the stream, and none of it is stored. Places are 32 bits
wide, and the stream repeats after 2^32 weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core.checks import Array


class Stream(NamedTuple):
    """It is drawn from `key`, or else given as `bits`. A kernel takes the first kind alone."""

    threshold: Any  # A weight is kept if 24 random bits are below it.
    keep_prob: Any
    key: Array | None = None  # Two int32.
    bits: Array | None = None  # uint8, lowest bit first.


def stream(keep_prob: float, dtype: np.dtype, **source: Array) -> Stream:
    threshold = round(float(np.float32(keep_prob)) * 2**24)
    return Stream(np.int32(threshold), dtype.type(keep_prob), **source)


def key_from_jax(key: Array) -> jax.Array:
    return jax.random.bits(key, (2,), jnp.uint32).astype(jnp.int32)


def key_from_seed(seed: int, offset: int) -> np.ndarray:
    words = np.array([seed % 2**64, offset % 2**64], "<u8").view("<u4")
    return np.random.SeedSequence(words.tolist()).generate_state(2).view(np.int32)


def _mix(bits: jax.Array) -> jax.Array:
    """A permutation of uint32, with the multipliers of Chris Wellons's lowbias32."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def is_kept(source: Stream, places: jax.Array) -> jax.Array:
    places = places.astype(jnp.uint32)
    if source.bits is not None:
        byte = jnp.asarray(source.bits).at[places >> 3].get(mode="fill", fill_value=0)
        return (byte.astype(jnp.uint32) >> (places & 7)) & 1 == 1
    first, second = jnp.asarray(source.key).astype(jnp.uint32)
    return (_mix(_mix(places + first) ^ second) >> 8).astype(jnp.int32) < source.threshold
