"""RMSNorm of a sum, quantized. Nothing is rounded on the way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common import card, dtype_numbers
from npujax._ascend.common.ascend_checks import none_if_empty
from npujax._ascend.common.description import NO_BACKWARD, CardRules, Execution, Operator, Schema
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, by_token
from npujax._ascend.quantization import nibbles
from npujax._ascend.quantization.operators import affine, dynamic_dtype, sharing_a_scale
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.norm import api

_INT8 = np.dtype(np.int8)


@ascend_operator
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    scales2: Tensor | None = None,
    zero_points2: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: Number = 1e-6,
    div_mode: bool = True,
    dst_type: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`npu_quantize` of `rms_norm(x1 + x2, gamma) + beta`, to int8, once for each set of scales.

    In JAX: `npujax.add_rms_norm` and `npujax.quantize`.

    Args:
        x1: One addend.
        x2: The other, in the same shape and dtype.
        gamma: In the shape of their last axis or axes.
        scales1: In the shape of `gamma`, as the next four are. Any of them may hold one number.
        zero_points1: What is added after scaling, or None.
        beta: What is added after the norm.
        scales2: For `y2`, which without it is zeros.
        zero_points2: For `y2`.
        axis: It must be -1.
        epsilon: RMSNorm's.
        div_mode: Without it, the scales **multiply**.
        dst_type: None or int8.

    Returns:
        `(y1, y2, x1 + x2)`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: A `dst_type` other than int8.

    Examples:
        >>> import jax.numpy as jnp
        >>> x1, x2, ones = jnp.array([1.0, 3.0]), jnp.array([2.0, 1.0]), jnp.ones(2)
        >>> print(npu_add_rms_norm_quant(x1, x2, ones, ones / 10, ones)[0])
        [ 9 12]
    """
    checks.whole("axis", axis, -1, -1)
    dtype_numbers.require_int8("dst_type", dst_type)
    x1, x2, gamma, beta, *numbers = read(
        x1, x2, gamma, beta, scales1, zero_points1, scales2, zero_points2
    )
    summands = _checked(x1, x2, gamma, beta, epsilon)
    checks.floats(scales1=numbers[0])
    names = "scales1", "zero_points1", "scales2", "zero_points2"
    numbers = [_like_gamma(name, n, x1, gamma) for name, n in zip(names, numbers, strict=True)]
    return _static(summands, numbers[:2], numbers[2:], checks.flag("div_mode", div_mode))


def _checked(x1: Any, x2: Any, gamma: Any, beta: Any, epsilon: Any) -> tuple[Any, ...]:
    """The arguments of `_normalized`."""
    api.check_inputs("x1", x1, gamma)
    checks.alike(x1=x1, x2=x2)
    checks.same_dtype("x2", x2, "x1", x1)
    epsilon = checks.narrow(checks.number("epsilon", epsilon), checks.compute_dtype(x1))
    return x1, x2, gamma, _like_gamma("beta", beta, x1, gamma), epsilon


def _like_gamma(name: str, values: Any, x: Any, gamma: Any) -> Any:
    """With the rank of `x`."""
    if values is None:
        return None
    checks.arrays(**{name: values})
    if not name.startswith("zero_points") or values.dtype.kind not in "iu":
        checks.floats(**{name: values})
    if values.size == 1:
        return values.reshape([1] * x.ndim)
    checks.shape(name, values, gamma.shape, "that of gamma")
    return values.reshape(*[1] * (x.ndim - gamma.ndim), *gamma.shape)


def _normalized(x1: Any, x2: Any, gamma: Any, beta: Any, epsilon: Any) -> tuple[Any, Any]:
    """`y`, still wide, and the rounded sum."""
    wide = checks.compute_dtype(x1)
    total = x1.astype(wide) + x2.astype(wide)
    y = api.rms_norm(total, gamma.astype(wide), epsilon=epsilon)
    return y if beta is None else y + beta.astype(wide), total.astype(x1.dtype)


@partial(jax.jit, static_argnums=3)
def _static(summands: tuple[Any, ...], first: Any, second: Any, divides: bool) -> Any:
    y, total = _normalized(*summands)

    def quantized(scales: Any, zero_points: Any) -> jax.Array:
        if scales is None:
            return jnp.zeros_like(y, _INT8)
        return affine(y, scales, zero_points, _INT8, divides)

    return quantized(*first), quantized(*second), total


@ascend_operator
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: Number = 1e-6,
    output_mask: Sequence[bool] | None = None,
    y_dtype: int | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    """`npu_dynamic_quant` of `rms_norm(x1 + x2, gamma) + beta`, once or twice.

    In JAX: `npujax.add_rms_norm` and `npujax.quantize`. The other arguments are those of
    `npujax.compat.npu_add_rms_norm_quant`.

    Args:
        gamma: `[D]`.
        smooth_scale1: `[D]`. It multiplies what becomes `y1`.
        smooth_scale2: The same for `y2`.
        output_mask: Whether each of the two is wanted. None means the first, and the second too if
            **both** smooth scales are given.
        y_dtype: None or int8, or "quint4x2" for 4 bits.

    Returns:
        `(y1, y2, x1 + x2, scale1, scale2)`. Those that are not wanted have no axes.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: A `y_dtype` of float8.

    Examples:
        >>> import jax.numpy as jnp
        >>> x1, x2 = jnp.array([[1.0, 3.0]]), jnp.array([[2.0, 1.0]])
        >>> print(npu_add_rms_norm_dynamic_quant(x1, x2, jnp.ones(2))[0])
        [[ 95 127]]
    """
    if not dtype_numbers.is_four_bits(y_dtype):
        dtype_numbers.require_int8("y_dtype", y_dtype)
    dtype = dynamic_dtype("y_dtype", y_dtype)
    x1, x2, gamma, beta, first, second = read(x1, x2, gamma, beta, smooth_scale1, smooth_scale2)
    summands = _checked(x1, x2, gamma, beta, epsilon)
    checks.rank("gamma", gamma, "D")
    if dtype == np.int32:
        nibbles.require_whole_words("x1", x1)
    first = _like_gamma("smooth_scale1", first, x1, gamma)
    second = _like_gamma("smooth_scale2", second, x1, gamma)
    return _dynamic(summands, (first, second), _wanted(output_mask, first, second), dtype)


def _wanted(output_mask: Any, smooth_scale1: Any, smooth_scale2: Any) -> tuple[bool, ...]:
    if none_if_empty(output_mask) is None:
        return True, smooth_scale1 is not None and smooth_scale2 is not None
    if not isinstance(output_mask, list | tuple) or len(output_mask) != 2:
        raise TypeError(f"output_mask must be a list of two booleans, got {output_mask!r}")
    wanted = tuple(checks.flag("output_mask", flag) for flag in output_mask)
    if not any(wanted):
        raise ValueError("output_mask must not be false for both results")
    return wanted


@partial(jax.jit, static_argnums=(2, 3))
def _dynamic(summands: tuple[Any, ...], smoothings: Any, wanted: Any, dtype: np.dtype) -> Any:
    y, total = _normalized(*summands)

    def quantized(smoothing: Any, is_wanted: bool) -> tuple[jax.Array, jax.Array]:
        if not is_wanted:
            return jnp.zeros((), dtype), jnp.zeros((), y.dtype)
        smoothed = y if smoothing is None else y * smoothing.astype(y.dtype)
        return sharing_a_scale(smoothed, dtype, [y.ndim - 1])

    (y1, scale1), (y2, scale2) = map(quantized, smoothings, wanted)
    return y1, y2, total, scale1, scale2


def _static_limits(x1: Any, gamma: Any) -> None:
    """The inputs and `gamma` are float16 or bfloat16. Float32 warns before the 950."""
    card.floats(x1=x1)
    card.dtypes(card.dtype_name(x1), gamma=gamma)


def _static_needs_950(x1: Any) -> Iterator[str]:
    if card.dtype_name(x1) == "float32":
        yield "float32"


def _static_padding(x1: Any, gamma: Any) -> Padding:
    return by_token(x1.shape[: -gamma.ndim], arguments=["x1", "x2"], results=["y1", "y2", "total"])


def _dynamic_limits(x1: Any, gamma: Any) -> None:
    """The inputs and `gamma` are all float16 or all bfloat16."""
    card.halves(x1=x1, gamma=gamma)


def _dynamic_padding(x1: Any, smooth_scale1: Any, smooth_scale2: Any, output_mask: Any) -> Padding:
    wanted = _wanted(output_mask, smooth_scale1, smooth_scale2)
    numbers = [number for number, is_wanted in enumerate(wanted, 1) if is_wanted]
    results = [f"{name}{number}" for name in ("y", "scale") for number in numbers]
    return by_token(x1.shape[:-1], arguments=["x1", "x2"], results=["total", *results])


OPERATORS = [
    Operator(
        npu_add_rms_norm_quant,
        Schema(["y1", "y2", "total"]),
        CardRules(_static_limits, needs_950=_static_needs_950),
        Execution(_static_padding),
        NO_BACKWARD,
    ),
    Operator(
        npu_add_rms_norm_dynamic_quant,
        Schema(["y1", "y2", "total", "scale1", "scale2"], types={"output_mask": "bool[]?"}),
        CardRules(_dynamic_limits),
        Execution(_dynamic_padding),
        NO_BACKWARD,
    ),
]
