"""`quantize` and `quantized_matmul`."""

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
from npujax._ops.matmul.quantized_groups import by_groups
from npujax._ops.quantization import passes
from npujax._ops.quantization.blocks import Block, checked_block, scale_shape, spread
from npujax._ops.quantization.formula import INT8, LARGEST

_QUANTIZED_NAMES = "int8, float8_e4m3fn or float8_e5m2"


@takes_wrapped_arrays
def quantize(
    x: Array,
    dtype: Any,
    *,
    block: Sequence[int | None],
    scale: Array | None = None,
    scale_rule: str = "max",
) -> tuple[jax.Array, jax.Array]:
    """`x` in 8 bits, with a scale for each block of it, so that `x` is about `q * scale`.

    `q` is `x / scale`, rounded to nearest with ties to even, and clamped to what `dtype` holds. If
    `a` is a block's largest magnitude and `MAX` is the largest value of `dtype`, the scale is:

        "max":   a / MAX
        "floor": 2 ** (floor(log2(a)) - floor(log2(MAX)))    # The largest values may be clamped.
        "ceil":  2 ** ceil(log2(a / MAX))

    A block of zeros gives zeros, and a scale of 0. A block with an infinity or a NaN gets a scale
    that is not finite. Only the scale has a gradient.

    Args:
        x: An array of any shape.
        dtype: `jnp.int8`, `jnp.float8_e4m3fn` or `jnp.float8_e5m2`.
        block: The block's size on each axis, or None for the whole axis. So `(1, None)` gives each
            row of a matrix a scale. The last block on an axis may be short.
        scale: Scales to use, in the shape of those that would be found. None finds them.
        scale_rule: "max", "floor" or "ceil".

    Returns:
        `(q, scale)`. `q` has the shape of `x`. `scale` has the rank of `x` and a value for each
        block, in at least float32.

    Raises:
        ValueError: `block`, `scale_rule` or the shape of `scale` is wrong.
        TypeError: `x` or `scale` is not an array of floats, or `dtype` is none of the three.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(*quantize(jnp.array([254.0, 5.0, -127.0]), jnp.int8, block=[None]))
        [127   2 -64] [2.]
    """
    checks.floats(x=x)
    dtype = _dtype_among("dtype", dtype, LARGEST, _QUANTIZED_NAMES)
    sizes = checked_block("block", block, "x", x)
    if scale is not None:
        checks.floats(scale=scale)
        checks.shape(
            "scale", scale, scale_shape(x.shape, sizes), f"one for each block {sizes}", x=x
        )
    rule = checks.choice("scale_rule", scale_rule, "max", "floor", "ceil")
    return _jitted_quantize(x, scale, dtype, sizes, rule)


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
    dtype = jax.dtypes.canonicalize_dtype(_dtype_among("dtype", dtype, allowed, names))
    return _jitted_quantized_matmul(
        lhs, rhs, lhs_scale, rhs_scale, bias, group_sizes, blocks, dtype
    )


def _dtype_among(name: str, value: Any, allowed: Any, names: str) -> np.dtype:
    is_a_dtype = isinstance(value, str | type | np.dtype)
    try:
        if is_a_dtype and np.dtype(value) in allowed:
            return np.dtype(value)
    except TypeError:
        pass
    raise TypeError(f"{name} must be {names}, got {value!r}")


def _checked_operand(name: str, operand: Any, scale: Any, block: Any, *axes: str) -> Block | None:
    checks.arrays(**{name: operand})
    if operand.dtype not in checks.FLOATS and operand.dtype not in LARGEST:
        raise TypeError(f"{name} must hold floats, or {_QUANTIZED_NAMES}, got {operand.dtype}")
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


@partial(jax.jit, static_argnums=(2, 3, 4))
def _jitted_quantize(
    x: jax.Array, scale: jax.Array | None, dtype: np.dtype, block: Block, rule: str
) -> tuple[jax.Array, jax.Array]:
    spec = spec_of(x)
    scale_spec = [axis if size == 1 else None for axis, size in zip(spec, block, strict=True)]
    specs = PartitionSpec(*spec), PartitionSpec(*scale_spec)
    run = partial(passes.quantize, dtype=dtype, block=block, rule=rule)
    return automatically_sharded(run, specs, *vary_alike((x, scale)))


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
        rhs_scale = None if rhs_scale is None else spread(rhs_scale, rhs_block, rhs.shape)
        return passes.product(lhs, rhs, lhs_scale, rhs_scale, bias, dtype=dtype)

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
