"""Consecutive runs of rows, given by their lengths: groups, or packed sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Segments(NamedTuple):
    """Each segment's first row and length, in int32, and whether its results are to be spoiled."""

    starts: jax.Array
    lengths: jax.Array
    is_bad: jax.Array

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

    def bad_rows(self, rows: Any) -> jax.Array:
        """For each of the `rows`, whether a bad segment holds it."""
        count = jnp.asarray(rows, jnp.int32)
        first = jnp.min(jnp.where(self.is_bad, self.starts, count), initial=2**31 - 1)
        return jnp.arange(rows, dtype=jnp.int32) >= first


def segments(lengths: jax.Array, rows: Any) -> Segments:
    """Traced lengths cannot be refused if one is negative, or if they total more than `rows`.

    The first segment that is negative or reaches the last row is then bad. It takes all the rows
    that are left, and the segments after it are bad and empty.
    """
    # Unsigned, a negative length is too long, and one more than `rows` cannot overflow.
    limit = jnp.asarray(rows, jnp.uint32)
    too_many = limit + 1
    counts = jnp.minimum(lengths.astype(jnp.uint32), too_many)
    totals = lax.associative_scan(lambda a, b: a + jnp.minimum(b, too_many - a), counts)
    is_bad = (totals >= limit) & (totals[-1:] == too_many)
    ends = jnp.minimum(totals, limit).astype(jnp.int32)
    starts = jnp.pad(ends, (1, 0))[:-1]
    return Segments(starts, ends - starts, is_bad)
