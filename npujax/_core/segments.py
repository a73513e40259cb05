"""Consecutive runs of rows, given by their lengths: groups, or packed sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Segments(NamedTuple):
    """Each segment's first row and length, in int32."""

    starts: jax.Array
    lengths: jax.Array

    def of(self, rows: jax.Array) -> jax.Array:
        """The segment that holds each row, or the number of segments for a row after the last."""
        # A binary search, since `jnp.searchsorted` fails in a `shard_map` over only some mesh axes.
        ends = self.starts + self.lengths
        ended = jnp.zeros_like(rows, jnp.int32)  # So many are known to end before each row.
        for bit in reversed(range(len(ends).bit_length())):
            more = ended + 2**bit
            have_ended = (more <= len(ends)) & (ends.at[more - 1].get(mode="clip") <= rows)
            ended = jnp.where(have_ended, more, ended)
        return ended


def segments(lengths: jax.Array, rows: Any) -> Segments:
    """Traced lengths cannot be refused: a negative one is 0, and all are cut off at `rows`."""
    limit = jnp.asarray(rows, jnp.uint32)  # Unsigned, so that two lengths cannot overflow.
    counts = jnp.minimum(jnp.maximum(lengths, 0).astype(jnp.uint32), limit)
    ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, limit), counts).astype(jnp.int32)
    starts = jnp.pad(ends, (1, 0))[:-1]
    return Segments(starts, ends - starts)
