"""Calls for `python -m npujax --check`."""

from functools import partial

from npujax._core.samples import Sample, Size
from npujax._ops.renorm import api


def samples(size: Size) -> list[Sample]:
    indices = size.integers(size.tokens, size.tokens // 2)
    renorm = partial(api.embedding_renorm, indices=indices, max_norm=1)
    table = size.normal(size.tokens, size.width)
    return [Sample("embedding_renorm", renorm, [table], has_gradients=False)]
