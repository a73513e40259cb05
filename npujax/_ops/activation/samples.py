"""Calls for `python -m npujax --check`."""

from npujax._core.samples import Sample, Size
from npujax._ops.activation import api


def samples(size: Size) -> list[Sample]:
    return [Sample("swiglu", api.swiglu, [size.normal(size.tokens, 2 * size.width)])]
