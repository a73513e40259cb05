"""Calls for `python -m npujax --check`."""

from functools import partial

import numpy as np

from npujax._core.samples import Sample, Size
from npujax._ops.mhc import api


def samples(size: Size) -> list[Sample]:
    tokens, n, width = size.tokens, 4, size.width
    coefficients = partial(size.normal, dtype=np.float32)
    x, h_out = size.normal(tokens, n, width), size.normal(tokens, width)
    phi = coefficients(n * (n + 2), n * width, scale=(n * width) ** -0.5)
    return [
        Sample("mhc_pre", api.mhc_pre, [x, phi, coefficients(3), coefficients(len(phi))]),
        Sample(
            "mhc_post",
            api.mhc_post,
            [x, coefficients(tokens, n, n), h_out, coefficients(tokens, n)],
        ),
    ]
