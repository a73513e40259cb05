"""Calls for `python -m npujax --check`."""

from functools import partial

from npujax._core.samples import Sample, Size
from npujax._ops.loss import api


def samples(size: Size) -> list[Sample]:
    loss = partial(api.cross_entropy, labels=size.integers(size.width, size.tokens))
    return [Sample("cross_entropy", loss, [size.normal(size.tokens, size.width)])]
