"""Which keys of its sequence each query sees."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from npujax._core.segments import Segments, segments
from npujax._core.spoiling import is_within
from npujax._ops.attention.operands import Inputs
from npujax._ops.attention.spans import KeySpans, Pattern, key_span


class SeenKeys(NamedTuple):
    """Query `t` sees keys `begin[t]` to `end[t]` of `sequence[t]`, which is a row of the table.

    It `is_bad` if its sequence's traced lengths do not fit. Then it sees no key.
    """

    sequence: jax.Array
    begin: jax.Array
    end: jax.Array
    is_bad: jax.Array


def room_of(inputs: Inputs, table: jax.Array) -> Any:
    """The most keys that a sequence can have."""
    return table.shape[1] * inputs.key.shape[1]


def _key_counts(inputs: Inputs, table: jax.Array, pattern: Pattern) -> tuple[jax.Array, jax.Array]:
    """For each sequence, its number of keys, and whether that is 0 because it did not fit."""
    fits = is_within(pattern.key_lengths, room_of(inputs, table))
    return jnp.where(fits, pattern.key_lengths, 0), ~fits


def seen_keys(inputs: Inputs, table: jax.Array, pattern: Pattern) -> SeenKeys:
    tokens = inputs.query.shape[0]
    token = jnp.arange(tokens, dtype=jnp.int32)
    key_counts, is_bad = _key_counts(inputs, table, pattern)
    if pattern.query_lengths is None:
        return SeenKeys(token, *key_span(pattern.band, 0, 1, key_counts), is_bad)
    queries = segments(pattern.query_lengths, tokens)
    found = queries.of(token)
    sequence = jnp.minimum(found, table.shape[0] - 1)
    is_padding = found != sequence
    is_bad = (is_bad | queries.is_bad)[sequence] & ~is_padding
    key_count = jnp.where(is_bad | is_padding, 0, key_counts[sequence])
    row = token - queries.starts[sequence]
    begin, end = key_span(pattern.band, row, queries.lengths[sequence], key_count)
    return SeenKeys(sequence, begin, end, is_bad)


def as_packed(inputs: Inputs, table: jax.Array, pattern: Pattern) -> tuple[Segments, KeySpans]:
    """The sequences' keys and the queries' spans, numbered as if the keys lay end to end."""
    seen = seen_keys(inputs, table, pattern)
    key_counts, _ = _key_counts(inputs, table, pattern)
    keys = segments(key_counts, 2**31 - 1)
    first_key = keys.starts[seen.sequence]
    is_bad = seen.is_bad | keys.is_bad[seen.sequence]
    begin, end = first_key + seen.begin, first_key + seen.end
    return keys, KeySpans(begin, jnp.where(is_bad, begin, end), bad_queries=is_bad[None])
