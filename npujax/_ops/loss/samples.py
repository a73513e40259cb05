"""Calls for `python -m npujax --check`."""

from functools import partial

from npujax._core.samples import Sample, Size
from npujax._ops.loss import api, fused


def samples(size: Size) -> list[Sample]:
    labels, x = size.integers(size.width, size.tokens), size.normal(size.tokens, size.width)
    loss = partial(api.cross_entropy, labels=labels)
    with_head = partial(fused.linear_cross_entropy, labels=labels, logits_soft_cap=5)
    return [
        Sample("cross_entropy", loss, [x]),
        Sample("linear_cross_entropy", with_head, [x, size.normal(size.width, size.width) / 8]),
    ]
