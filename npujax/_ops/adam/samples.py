"""Calls for `python -m npujax --check`."""

from functools import partial

from npujax._core.samples import Sample, Size
from npujax._ops.adam import api


def samples(size: Size) -> list[Sample]:
    var, m, root, grad = (size.normal(size.tokens, size.width) for _ in range(4))
    step = partial(api.apply_adam_w, lr=0.1, beta1_power=0.5, beta2_power=0.5)
    return [Sample("apply_adam_w", step, [var, m, root * root, grad], has_gradients=False)]
