"""Calls for `python -m npujax --check`."""

from npujax._core.samples import Sample, Size
from npujax._ops.mhc import sinkhorn as api


def samples(size: Size) -> list[Sample]:
    return [Sample("mhc_sinkhorn", api.mhc_sinkhorn, [size.normal(size.tokens, 4, 4)])]
