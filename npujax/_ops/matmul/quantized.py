"""`quantized_matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices
from npujax._core.sharding import append_axis_spec, automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.matmul import passes
from npujax._ops.matmul.quantized_groups import by_groups
from npujax._ops.quantization.api import QUANTIZED_NAMES, dtype_among
from npujax._ops.quantization.blocks import Block, checked_block, scale_shape, spread
from npujax._ops.quantization.formula import INT8, LARGEST


@takes_wrapped_arrays
def quantized_matmul(
    lhs: Array,
    rhs: Array,
    lhs_scale: Array | None,
    rhs_scale: Array | None,
    bias: Array | None = None,
    *,
    dtype: Any,
    group_sizes: Indices | None = None,
    lhs_block: Sequence[int | None] | None = None,
    rhs_block: Sequence[int | None] | None = None,
) -> jax.Array:
    """`(lhs * lhs_scale) @ (rhs * rhs_scale) + bias`, rounded once.

    Products of int8 by int8 are summed exactly, unless a scale changes along `K`. All others are
    summed in at least float32.

    Args:
        lhs: `[..., M, K]`, of int8, float8 or any float dtype.
        rhs: `[..., K, N]`, of any of those. That is the transpose of `linear`'s weight. The leading
            axes broadcast.
        lhs_scale: Floats, or None for 1. Without `lhs_block`, any axis may be 1 and leading ones
            absent.
        rhs_scale: The same for `rhs`.
        bias: `[N]` floats, or `[G, N]` with `group_sizes`.
        dtype: The result's: a float dtype, or int32 for int8 by int8 with no scale or bias. A sum
            that int32 cannot hold is then clamped, which takes a `K` of at least 131,072.
        group_sizes: `[G]` counts. Then `lhs` is `[M, K]`, `rhs` is `[G, K, N]`, and the groups of
            rows are as in `grouped_matmul`.
        lhs_block: The `block` with which `quantize` made `lhs` and its scale.
        rhs_block: The same for `rhs`.

    Returns:
        `[..., M, N]`, in `dtype`.

    Raises:
        ValueError: The shapes or the blocks do not fit one another.
        TypeError: An array has the wrong dtype, or `dtype` is not allowed.

    Examples:
        >>> import jax.numpy as jnp
        >>> from npujax import quantize
        >>> weight, scale = quantize(jnp.array([[127.0], [-1.0]]), jnp.int8, block=(None, 1))
        >>> print(quantized_matmul(jnp.ones((1, 2)), weight, None, scale, dtype=jnp.float32))
        [[126.]]
    """
    blocks = (
        _checked_operand("lhs", lhs, lhs_scale, lhs_block, "M", "K"),
        _checked_operand("rhs", rhs, rhs_scale, rhs_block, "K", "N"),
    )
    *matrices, _, columns = rhs.shape
    product_shape(lhs=lhs, rhs=rhs)
    if group_sizes is not None:
        group_sizes = _checked_groups(group_sizes, lhs, rhs)
    if bias is not None:
        checks.floats(bias=bias)
        is_grouped = group_sizes is not None
        expected = (*matrices, columns) if is_grouped else (columns,)
        checks.shape("bias", bias, expected, "[G, N]" if is_grouped else "[N]", rhs=rhs)
    is_exact = lhs.dtype == rhs.dtype == INT8 and all(
        a is None for a in (lhs_scale, rhs_scale, bias)
    )
    allowed = {*checks.FLOATS, np.dtype(np.int32)} if is_exact else checks.FLOATS
    names = f"{checks.FLOAT_NAMES}, or int32 for int8 by int8 with no scale or bias"
    dtype = jax.dtypes.canonicalize_dtype(dtype_among("dtype", dtype, allowed, names))
    return _jitted_quantized_matmul(
        lhs, rhs, lhs_scale, rhs_scale, bias, group_sizes, blocks, dtype
    )


def _checked_operand(name: str, operand: Any, scale: Any, block: Any, *axes: str) -> Block | None:
    checks.arrays(**{name: operand})
    if operand.dtype not in checks.FLOATS and operand.dtype not in LARGEST:
        raise TypeError(f"{name} must hold floats, or {QUANTIZED_NAMES}, got {operand.dtype}")
    checks.rank(name, operand, "...", *axes)
    scale_name = f"{name}_scale"
    sizes = None if block is None else checked_block(f"{name}_block", block, name, operand)
    if scale is None:
        return None
    checks.floats(**{scale_name: scale})
    if sizes is None:
        checks.broadcasts(scale_name, scale, operand.shape, f"that of {name}, with no {name}_block")
    else:
        why = f"one for each {name}_block {sizes}"
        checks.shape(scale_name, scale, scale_shape(operand.shape, sizes), why, **{name: operand})
    return sizes


def product_shape(**operands: Array) -> tuple[int, ...]:
    """Of two arrays with at least two axes, under the caller's names."""
    (lhs_name, lhs), (rhs_name, rhs) = operands.items()
    *matrices, _, columns = rhs.shape
    expected = *matrices, lhs.shape[-1], columns
    checks.shape(rhs_name, rhs, expected, "[..., K, N]", **{lhs_name: lhs})
    try:
        return *jnp.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2]), lhs.shape[-2], columns
    except ValueError:
        raise ValueError(
            f"the leading axes of {lhs_name} and {rhs_name} must broadcast, got {lhs.shape} and"
            f" {rhs.shape}"
        ) from None


def _checked_groups(group_sizes: Any, lhs: Array, rhs: Array) -> Array:
    sizes = checks.lengths("group_sizes", group_sizes, lhs.shape[0], "lhs")
    if (lhs.ndim, rhs.ndim) != (2, 3):
        raise ValueError(
            f"group_sizes needs lhs as [M, K] and rhs as [G, K, N], got {lhs.shape} and {rhs.shape}"
        )
    checks.shape("group_sizes", sizes, rhs.shape[:1], "[G]", rhs=rhs)
    return sizes


@partial(jax.jit, static_argnums=(6, 7))
def _jitted_quantized_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: jax.Array | None,
    rhs_scale: jax.Array | None,
    bias: jax.Array | None,
    group_sizes: jax.Array | None,
    blocks: tuple[Block | None, Block | None],
    dtype: np.dtype,
) -> jax.Array:
    lhs_block, rhs_block = blocks

    def dense(rhs_block: Block | None, left: Any, right: Any) -> jax.Array:
        (lhs, lhs_scale), (rhs, rhs_scale, bias) = left, right
        group_size = rhs_block[-2] if rhs_block else 1
        if rhs_scale is not None:  # The pass spreads it along the summed axis, if it must.
            other_axes = rhs_block and (*rhs_block[:-2], None, rhs_block[-1])
            rhs_scale = spread(rhs_scale, other_axes, rhs.shape)
        scaled = lhs, rhs, lhs_scale, rhs_scale
        return passes.quantized(*scaled, bias, dtype=dtype, group_size=group_size)

    def product(operands: Any, scales: Any, bias: Any, group_sizes: Any) -> jax.Array:
        (lhs, rhs), (lhs_scale, rhs_scale) = operands, scales
        if lhs_scale is not None:
            lhs_scale = spread(lhs_scale, lhs_block, lhs.shape)
        if group_sizes is None:
            return dense(rhs_block, (lhs, lhs_scale), (rhs, rhs_scale, bias))

        if lhs_scale is not None:
            wide = lhs_scale.astype(checks.compute_dtype(lhs_scale))  # For its gradient's sum.
            lhs_scale = jnp.broadcast_to(wide, (lhs.shape[0], wide.shape[1]))
        if rhs_scale is not None:
            rhs_scale = spread(rhs_scale, rhs_block and rhs_block[:1], rhs.shape)
        of_one_matrix = partial(dense, rhs_block and rhs_block[1:])
        return by_groups(of_one_matrix, (lhs, lhs_scale), (rhs, rhs_scale, bias), group_sizes)

    added_axes = 0 if group_sizes is not None else max(rhs.ndim - lhs.ndim, 0)
    spec = append_axis_spec((*[None] * added_axes, *spec_of(lhs)[:-1]), spec_of(rhs)[-1])
    arguments = vary_alike(((lhs, rhs), (lhs_scale, rhs_scale), bias, group_sizes))
    return automatically_sharded(product, PartitionSpec(*spec), *arguments)
