"""Calls for `python -m npujax --check`."""

from npujax._core.samples import Sample, Size
from npujax._ops.matmul import linear as api


def samples(size: Size) -> list[Sample]:
    x, weight = size.normal(size.tokens, size.width), size.normal(size.width, size.width, scale=0.1)
    return [Sample("linear", api.linear, [x, weight, size.normal(size.width)])]
