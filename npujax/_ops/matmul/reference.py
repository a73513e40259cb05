"""The matrix products in float64 NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npujax._core.float64 import f64
from npujax._ops.quantization.reference import Block, blocks_of


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> np.ndarray:
    """`npujax.linear` in float64 NumPy.

    Examples:
        >>> print(linear([1, 2], [[3, 4]], [0.5]))
        [11.5]
    """
    return f64(x) @ f64(weight).T + (0 if bias is None else f64(bias))


def grouped_matmul(
    lhs: ArrayLike, rhs: ArrayLike, group_sizes: ArrayLike, bias: ArrayLike | None = None
) -> np.ndarray:
    """`npujax.grouped_matmul` in float64 NumPy.

    Examples:
        >>> print(grouped_matmul([[1], [2]], [[[10]], [[20]]], [1, 1]).ravel())
        [10. 40.]
    """
    lhs, rhs = f64(lhs), f64(rhs)
    out, start = np.zeros((len(lhs), rhs.shape[2])), 0
    for group, size in enumerate(np.asarray(group_sizes).tolist()):
        rows = slice(start, start + size)
        out[rows] = lhs[rows] @ rhs[group] + (0 if bias is None else f64(bias)[group])
        start += size
    return out


def quantized_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scale: ArrayLike | None,
    rhs_scale: ArrayLike | None,
    bias: ArrayLike | None = None,
    *,
    dtype: Any = None,
    group_sizes: ArrayLike | None = None,
    lhs_block: Block | None = None,
    rhs_block: Block | None = None,
) -> np.ndarray:
    """`npujax.quantized_matmul` in float64 NumPy.

    Nothing is rounded, so `dtype` has no effect.

    Examples:
        >>> print(quantized_matmul([[1, 2]], [[3], [4]], None, [[0.5]]))
        [[5.5]]
    """

    def scaled(operand: ArrayLike, scale: ArrayLike | None, block: Block | None) -> np.ndarray:
        values = f64(operand)
        if scale is None:
            return values
        return values * (f64(scale) if block is None else f64(scale)[blocks_of(values, block)])

    lhs, rhs = scaled(lhs, lhs_scale, lhs_block), scaled(rhs, rhs_scale, rhs_block)
    if group_sizes is not None:
        return grouped_matmul(lhs, rhs, group_sizes, bias)
    return lhs @ rhs + (0 if bias is None else f64(bias))
