"""Calls for `python -m npujax --check`."""

from functools import partial

from npujax._core.samples import Sample, Size
from npujax._ops.matmul import grouped as api


def samples(size: Size) -> list[Sample]:
    product = partial(api.grouped_matmul, group_sizes=size.lengths(5, size.tokens - 3))
    arrays = [
        size.normal(size.tokens, size.width),
        size.normal(5, size.width, size.width // 2, scale=0.1),
    ]
    return [Sample("grouped_matmul", product, arrays)]
