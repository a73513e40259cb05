"""Quantizing in float64 NumPy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64

Block = Sequence[int | None]


def quantize(
    x: ArrayLike,
    dtype: Any,
    *,
    block: Block,
    scale: ArrayLike | None = None,
    scale_rule: str = "max",
) -> tuple[np.ndarray, np.ndarray]:
    """`npujax.quantize` in float64 NumPy.

    Which way a value rounds is part of the operator's meaning. So unless `x` is float64, the scale
    and the quotient are rounded to float32, and `q` has `dtype`.

    Examples:
        >>> print(*quantize([254, 5, -127], "int8", block=[None]))
        [127   2 -64] [2.]
    """
    is_narrow = np.asarray(x).dtype.itemsize <= 4
    block = [size and int(size) for size in block]
    x, is_int8 = f64(x), np.dtype(dtype) == np.int8
    limits = np.iinfo(dtype) if is_int8 else jnp.finfo(dtype)

    def rounded(value: ArrayLike) -> np.ndarray:
        return f64(np.asarray(value, np.float32) if is_narrow else value)

    if scale is None:
        pairs = zip(x.shape, block, strict=True)
        largest = np.zeros([1 if size is None else -(-length // size) for length, size in pairs])
        np.maximum.at(largest, blocks_of(x, block), np.abs(x))
        scale = rounded(largest / float(limits.max))
        is_ordinary = np.isfinite(scale) & (scale > 0)
        if scale_rule == "floor":
            exponent = np.floor(np.log2(largest[is_ordinary])) - math.floor(math.log2(limits.max))
            scale[is_ordinary] = 2**exponent
        elif scale_rule == "ceil":
            scale[is_ordinary] = 2 ** np.ceil(np.log2(scale[is_ordinary]))
    scale = rounded(scale)
    divisor = scale[blocks_of(x, block)]
    ratio = rounded(np.divide(x, divisor, out=np.zeros_like(x), where=divisor != 0))
    if is_int8:
        ratio = np.rint(np.nan_to_num(ratio))
    return ratio.clip(float(limits.min), float(limits.max)).astype(dtype), scale


def blocks_of(array: np.ndarray, block: Block) -> tuple[Any, ...]:
    """On each axis, the number of each element's block."""
    pairs = zip(np.indices(array.shape), block, strict=True)
    return tuple(0 * index if size is None else index // size for index, size in pairs)
