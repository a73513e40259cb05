"""Calls for `python -m npujax --check`."""

from npujax._core.samples import Sample, Size
from npujax._ops.norm import api


def samples(size: Size) -> list[Sample]:
    x, residual = (size.normal(size.tokens, size.width) for _ in range(2))
    return [Sample("add_rms_norm", api.add_rms_norm, [x, residual, size.normal(size.width)])]
