"""Calls for `python -m npujax --check`."""

from functools import partial

import jax

from npujax._core.samples import Sample, Size
from npujax._ops.attention import api


def samples(size: Size) -> list[Sample]:
    def arrays(*tokens: int) -> list[jax.Array]:
        return [size.normal(*tokens, heads, 64) for heads in (4, 2, 2)]

    length = size.tokens // 4 * 2
    # The last tokens are padding, and some queries are masked whole.
    lengths = size.lengths(5, size.tokens - 3)
    mask = (size.integers(8, length, length) > 0) & (size.integers(8, length, 1) > 0)
    sliding = partial(
        api.attention, is_causal=True, local_window_size=(100, 0), sink=size.normal(4)
    )
    packed = partial(api.packed_attention, query_lengths=lengths, is_causal=True)
    return [
        Sample("attention, causal", partial(api.attention, is_causal=True), arrays(2, length + 1)),
        Sample("attention, masked", partial(api.attention, mask=mask), arrays(2, length)),
        Sample("attention, sliding", sliding, arrays(2, length)),
        Sample("packed_attention", packed, arrays(size.tokens)),
    ]
