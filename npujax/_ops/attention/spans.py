"""Windows, causality and packing all come to one thing: each query may see one span of keys."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core.segments import segments
from npujax._core.spoiling import is_within
from npujax._ops.attention.dropout import Stream
from npujax._ops.attention.known import Band

# No sequence is this long, and a position plus this still fits in int32.
UNBOUNDED = 2**30


class Pattern(NamedTuple):
    """What a caller says about who sees whom. Another value of it compiles nothing."""

    band: Any  # From `band_array`.
    mask: Any = None
    query_lengths: Any = None  # Both are None unless the sequences are packed.
    key_lengths: Any = None
    stream: Stream | None = None
    counts: Any = None  # Of queries and of keys, where unpacked sequences end in padding.
    # The same for each row of the batch, as two arrays of `[B]`. Unlike `counts`, they leave
    # dropout's stream laid out for the whole arrays.
    row_lengths: Any = None


def band_array(band: Band) -> np.ndarray:
    sides = [UNBOUNDED if side is None else side for side in (band.left, band.right)]
    bounded = [min(max(side, -UNBOUNDED), UNBOUNDED) for side in sides]
    return np.array([*bounded, band.bottom_right], np.int32)


class KeySpans(NamedTuple):
    """Query `i` sees key `j` if `begin[i] <= j < end[i]` and `mask[b, h, i, j - mask_shift[i]]`.

    Where the rows of the batch have lengths of their own, `begin` and `end` are `[B, Sq]`.
    Their weight's place in dropout's stream is `(b * N + h) * head_stride[i] + place[i] + j`.
    """

    begin: jax.Array
    end: jax.Array
    mask: jax.Array | None = None
    mask_shift: jax.Array | None = None  # None for 0.
    stream: Stream | None = None
    head_stride: Any = None  # Only a stream needs these two.
    place: Any = None
    # `[B, Sq]` and `[B, Sk]`: the tokens of sequences whose traced lengths do not fit. Such a query
    # sees no key. Each pass spoils the results of both.
    bad_queries: jax.Array | None = None
    bad_keys: jax.Array | None = None


def key_spans(pattern: Pattern, query: jax.Array, key: jax.Array) -> KeySpans:
    _, queries, heads, _ = query.shape
    keys = key.shape[1]
    if pattern.query_lengths is not None:
        return _packed(pattern, queries, keys, heads)
    row = jnp.arange(queries, dtype=jnp.int32)
    counts = (queries, keys) if pattern.counts is None else pattern.counts
    query_count, key_count = (jnp.full_like(row, count) for count in counts)
    bad_queries = bad_keys = None
    if pattern.row_lengths is not None:
        of_queries, of_keys = pattern.row_lengths
        is_bad = ~(is_within(of_queries, queries) & is_within(of_keys, keys))
        lengths = jnp.where(is_bad, 0, of_queries), jnp.where(is_bad, 0, of_keys)
        begin, end = jax.vmap(partial(_span_before_padding, pattern.band, row))(*lengths)
        bad_queries = jnp.broadcast_to(is_bad[:, None], query.shape[:2])
        bad_keys = jnp.broadcast_to(is_bad[:, None], key.shape[:2])
    elif pattern.counts is not None:
        begin, end = _span_before_padding(pattern.band, row, query_count, key_count)
    else:
        begin, end = key_span(pattern.band, row, query_count, key_count)
    mask = None if pattern.mask is None else with_four_axes(pattern.mask)
    head_stride, place = query_count * key_count, row * key_count
    return KeySpans(
        begin, end, mask, None, pattern.stream, head_stride, place, bad_queries, bad_keys
    )


def with_four_axes(array: jax.Array) -> jax.Array:
    return jnp.expand_dims(array, range(4 - array.ndim))


def key_span(
    band: jax.Array, row: Any, query_count: Any, key_count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right, bottom_right = band
    diagonal = row + bottom_right * (key_count - query_count)
    return jnp.clip(diagonal - left, 0, key_count), jnp.clip(diagonal + right + 1, 0, key_count)


def _span_before_padding(
    band: jax.Array, row: jax.Array, query_count: jax.Array, key_count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    begin, end = key_span(band, row, query_count, key_count)
    return begin, jnp.where(row < query_count, end, begin)


def _packed(pattern: Pattern, queries: Any, keys: Any, heads: int) -> KeySpans:
    # Tokens past the total go to one more sequence, which is empty.
    of_queries = segments(jnp.pad(pattern.query_lengths, (0, 1)), queries)
    of_keys = segments(jnp.pad(pattern.key_lengths, (0, 1)), keys)
    token = jnp.arange(queries, dtype=jnp.int32)
    sequence = jnp.minimum(of_queries.of(token), len(pattern.query_lengths))
    row, first_key = token - of_queries.starts[sequence], of_keys.starts[sequence]
    key_count = of_keys.lengths[sequence]
    begin, end = key_span(pattern.band, row, of_queries.lengths[sequence], key_count)

    is_bad = of_queries.is_bad | of_keys.is_bad
    mask = mask_shift = None
    if pattern.mask is not None:
        rows, columns = pattern.mask.shape
        is_bad |= (of_queries.lengths > rows) | (of_keys.lengths > columns)
        if pattern.mask.size:
            mask, mask_shift = pattern.mask.at[row].get(mode="clip")[None, None], first_key
    is_bad = is_bad.at[-1].set(False)
    bad_queries = is_bad[sequence]
    bad_keys = is_bad.at[of_keys.of(jnp.arange(keys, dtype=jnp.int32))].get(mode="clip")
    end = jnp.where(bad_queries, begin, end)

    areas = of_queries.lengths * of_keys.lengths
    first_place = heads * (jnp.cumsum(areas, dtype=jnp.int32) - areas)
    place = first_place[sequence] + row * key_count - first_key
    begin, end = first_key + begin, first_key + end
    spans = KeySpans(begin, end, mask, mask_shift, pattern.stream, areas[sequence], place)
    return spans._replace(bad_queries=bad_queries[None], bad_keys=bad_keys[None])
