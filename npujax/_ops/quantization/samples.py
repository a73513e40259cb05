"""Calls for `python -m npujax --check`."""

import jax
import numpy as np

from npujax._core.samples import Sample, Size
from npujax._ops.matmul.quantized import quantized_matmul
from npujax._ops.quantization import api


def samples(size: Size) -> list[Sample]:
    weight = (size.integers(255, size.width, size.tokens) - 127).astype(np.int8)

    def quantize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return api.quantize(x, np.int8, block=(1, None))

    def product(x: jax.Array, scale: jax.Array) -> jax.Array:
        return quantized_matmul(x, weight, None, scale, dtype=x.dtype)

    operands = [size.normal(3, size.width), size.normal(1, size.tokens, scale=1e-3)]
    return [
        Sample("quantize", quantize, [size.normal(size.tokens, size.width)], has_gradients=False),
        Sample("quantized_matmul", product, operands, has_gradients=False),
    ]
