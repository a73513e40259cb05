"""Calls for `python -m npujax --check`."""

from functools import partial

import jax
import numpy as np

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
        *_hard_for_libraries(size),
    ]


def _hard_for_libraries(size: Size) -> list[Sample]:
    """Calls that a GPU's library gets wrong, unless npujax pads or declines them."""

    def arrays(*shape: int) -> list[jax.Array]:
        return [size.normal(*shape) for _ in range(3)]

    def low_logits(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        """One feature takes 128 from every logit."""
        query, key = query.at[..., 0].set(32), key.at[..., 0].set(-32)
        return api.attention(query, key, value, mask=np.tri(192, dtype=bool))

    both_sides = partial(api.attention, local_window_size=20)
    ahead = partial(api.attention, local_window_size=(-200, 0))
    shared_mask = jax.vmap(partial(api.attention, mask=size.integers(8, 2, 2, 128, 128) > 0))
    return [
        Sample("attention, 72 long", both_sides, arrays(1, 72, 2, 64)),
        Sample("attention, no keys", ahead, arrays(1, 512, 2, 64)),
        Sample("attention, low lse", low_logits, arrays(1, 192, 2, 64)),
        Sample("attention, wide", api.attention, arrays(1, 128, 2, 256)),
        Sample("attention, batch", jax.vmap(api.attention), arrays(2, 2**15, 2, 1, 8)),
        Sample("attention, vmap", shared_mask, arrays(3, 2, 128, 2, 64)),
    ]
