"""Calls for `python -m npujax --check`."""

import jax

from npujax._core.samples import Sample, Size
from npujax._ops.moe import api


def samples(size: Size) -> list[Sample]:
    expert_ids = size.integers(8, size.tokens, 2)

    def there_and_back(tokens: jax.Array, probs: jax.Array) -> jax.Array:
        copies, positions, _ = api.moe_permute(tokens, expert_ids, 8)
        return api.moe_unpermute(copies, positions, probs)

    arrays = [size.normal(size.tokens, size.width), size.normal(size.tokens, 2)]
    return [Sample("moe routing", there_and_back, arrays)]
