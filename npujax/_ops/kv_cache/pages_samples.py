"""Calls for `python -m npujax --check`."""

from functools import partial

import numpy as np

from npujax._core.samples import Sample, Size
from npujax._ops.kv_cache import pages as api


def samples(size: Size) -> list[Sample]:
    write = partial(api.write_pages, slots=7 * np.arange(size.tokens // 2) - 7)
    arrays = [
        size.normal(size.tokens, 4, 2, size.width),
        size.normal(size.tokens // 2, 2, size.width),
    ]
    return [Sample("write_pages", write, arrays, has_gradients=False)]
