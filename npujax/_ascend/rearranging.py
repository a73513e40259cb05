"""Ascend's operators that JAX spells in a line or two, and that so have no functional form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.ascend_checks import (
    none_if_empty,
    out_of_scope,
    require_dtype,
    require_mode,
)
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying
from npujax._core import checks


@ascend_operator
def npu_confusion_transpose(
    self: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> jax.Array:
    """A transpose and a reshape, in either order.

    In JAX: `x.transpose(perm).reshape(shape)`.

    Args:
        self: An array of any dtype.
        perm: The order of the axes.
        shape: What it is reshaped to.
        transpose_first: Without it the reshape comes first, and `shape` is **not** the result's.

    Returns:
        A copy.

    Raises:
        ValueError: `perm` or `shape` does not fit.
        TypeError: An argument has the wrong type.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_confusion_transpose(jnp.arange(4), [1, 0], [2, 2], False).ravel())
        [0 2 1 3]
    """
    (x,) = read(self)
    checks.arrays(self=x)
    sizes = checks.whole_numbers("shape", shape)
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ValueError(f"shape must hold the {x.size} values of self, got {shape}")
    transposes_first = checks.flag("transpose_first", transpose_first)
    rank, of = (x.ndim, "self") if transposes_first else (len(sizes), "shape")
    order = _permutation("perm", perm, rank, of)
    return _rearranged(x, order, sizes, transposes_first)


def _permutation(name: str, given: Any, rank: int, of: str) -> tuple[int, ...]:
    axes = tuple(axis + rank if axis < 0 else axis for axis in checks.whole_numbers(name, given))
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"{name} must name each of the {rank} axes of {of} once, got {given}")
    return axes


@partial(jax.jit, static_argnums=(1, 2, 3))
def _rearranged(x: jax.Array, order: Any, shape: Any, transposes_first: bool) -> jax.Array:
    if transposes_first:
        return x.transpose(order).reshape(shape).copy()
    return x.reshape(shape).transpose(order).copy()


@ascend_operator
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: None = None,
    scale: None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> jax.Array:
    """A batch of matrix products, with the batch **second** in the result.

    In JAX: `jnp.einsum("bmk,bkn->mbn", x, weight)`.

    Args:
        input: `[B, M, K]`, once it is transposed by `perm_x1`.
        weight: `[B, K, N]`, once it is transposed by `perm_x2`. It has the same float dtype.
        perm_x1: None means [0, 1, 2].
        perm_x2: The same for `weight`.
        perm_y: None or [1, 0, 2], which mean the same.

    Returns:
        `[M, B, N]`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `bias`, `scale`, and a `batch_split_factor` other than 1.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_transpose_batchmatmul(jnp.ones((2, 1, 3)), jnp.ones((2, 3, 1))).shape)
        (1, 2, 1)
    """
    out_of_scope(bias=bias, scale=scale)
    require_mode("batch_split_factor", 1 if batch_split_factor is None else batch_split_factor, 1)
    given_order = none_if_empty(perm_y)
    if given_order is not None and checks.whole_numbers("perm_y", given_order) != (1, 0, 2):
        raise ValueError(f"perm_y must be None or [1, 0, 2], got {perm_y}")
    x, weight = read(input, weight)
    checks.floats(input=x, weight=weight)
    checks.same_dtype("weight", weight, "input", x)
    checks.rank("input", x, "B", "M", "K")
    checks.rank("weight", weight, "B", "K", "N")
    x_order, weight_order = (
        (0, 1, 2) if none_if_empty(perm) is None else _permutation(name, perm, 3, "an operand")
        for name, perm in (("perm_x1", perm_x1), ("perm_x2", perm_x2))
    )
    x_shape = tuple(x.shape[axis] for axis in x_order)
    weight_shape = tuple(weight.shape[axis] for axis in weight_order)
    if weight_shape[:2] != x_shape[::2]:
        raise ValueError(
            "after perm_x1 and perm_x2, input must be [B, M, K] and weight [B, K, N], got"
            f" {x_shape} and {weight_shape}"
        )
    return _batch_product(x, weight, x_order, weight_order)


@partial(jax.jit, static_argnums=(2, 3))
def _batch_product(x: jax.Array, weight: jax.Array, x_order: Any, weight_order: Any) -> jax.Array:
    wide = checks.compute_dtype(x)
    operands = x.transpose(x_order).astype(wide), weight.transpose(weight_order).astype(wide)
    return jnp.einsum("bmk,bkn->mbn", *operands, precision="highest").astype(x.dtype)


@ascend_operator
def npu_sign_bits_pack(self: Tensor, size: int) -> jax.Array:
    """A bit for each value, which is 1 unless the value is negative. The lowest bit comes first.

    In JAX: `jnp.packbits(x >= 0, bitorder="little")`.

    Args:
        self: `[n]` floats.
        size: The result's number of rows. It divides `ceil(n / 8)`.

    Returns:
        uint8 `[size, ceil(n / 8) / size]`. The last byte is padded with 0 bits.

    Raises:
        ValueError: The shape or `size` is wrong.
        TypeError: The dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_sign_bits_pack(jnp.array([1.0, -1.0, 0.0, -2.0, 3.0]), 1))
        [[21]]
    """
    (x,) = read(self)
    checks.floats(self=x)
    checks.rank("self", x, "n")
    shape = _in_rows(size, (x.size + 7) // 8, "bytes")
    return jnp.packbits(jnp.greater_equal(x, 0), bitorder="little").reshape(shape)


@ascend_operator
def npu_sign_bits_unpack(input: Tensor, size: int, dtype: Any) -> jax.Array:
    """The reverse of `npu_sign_bits_pack`: 1 for each bit that is set, and -1 for the others.

    In JAX: `jnp.unpackbits(x, bitorder="little")`.

    Args:
        input: `[n]`, of uint8.
        size: The result's number of rows. It divides `8 * n`.
        dtype: The result's: float16 or float32.

    Returns:
        `[size, 8 * n / size]`.

    Raises:
        ValueError: The shape or `size` is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_sign_bits_unpack(jnp.array([21], jnp.uint8), 2, jnp.float32)[0])
        [ 1. -1.  1. -1.]
    """
    (packed,) = read(input)
    require_dtype("input", packed, "uint8")
    checks.rank("input", packed, "n")
    shape = _in_rows(size, 8 * packed.size, "bits")
    one = dtype_numbers.checked("dtype", dtype, "float16", "float32").type(1)
    return jnp.where(jnp.unpackbits(packed, bitorder="little"), one, -one).reshape(shape)


def _in_rows(size: Any, count: int, of: str) -> tuple[int, int]:
    rows = checks.count("size", size)
    if count % rows != 0:
        raise ValueError(f"size must divide the {count} {of}, got {rows}")
    return rows, count // rows


def _product_limits(input: Any) -> None:
    """The tensors are float16, bfloat16 or float32."""
    card.floats(input=input)


def _product_padding(input: Any, perm_x1: list[int] | None) -> Padding | None:
    order = perm_x1 or [0, 1, 2]
    if input.ndim != 3 or sorted(order) != [0, 1, 2]:
        return None
    axis = order[1]
    rows = Varying([input.shape[axis]], least=1)
    return Padding({"input": (*[None] * axis, rows)}, {"y": (rows,)})


def _pack_limits(self: Any) -> None:
    """The input is float16 or float32."""
    card.dtypes("float16", "float32", self=self)


_Y = Schema(["y"])
OPERATORS = [
    Operator(npu_confusion_transpose, _Y),
    Operator(
        npu_transpose_batchmatmul,
        _Y,
        CardRules(_product_limits),
        Execution(_product_padding),
        NO_BACKWARD,
    ),
    Operator(npu_sign_bits_pack, _Y, CardRules(_pack_limits), autograd=NO_BACKWARD),
    Operator(
        npu_sign_bits_unpack, Schema(["y"], types={"dtype": "ScalarType"}), autograd=NO_BACKWARD
    ),
]
