"""`QuantizedWeight`, and `quantize_weight`, which makes one."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.sharding import automatically_sharded, spec_of
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.quantization import weight_formula

_GROUP_SIZES = {4: 32, 8: 128}
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight in 4 or 8 bits, which `linear` and `grouped_matmul` take in place of floats.

    `quantize_weight` makes one. It is a pytree whose leaves are `values` and `scales`. Both begin
    with the weight's leading axes, so `scan` and `vmap` may run over those. Each weight is its
    integer times its group's scale.

    Args:
        values: int8 `[..., out, bytes]`, whatever `input_axis` is. With 4 bits a byte holds two
            neighbouring inputs in two's complement, and its low half is the even one.
        scales: bfloat16 `[..., out, groups]`. A scale may be negative.
        bits: 4 or 8.
        group_size: How many neighbouring inputs of one output share a scale.
        input_axis: -1 or -2: the axis of the original weight that a product sums over.
        missing_inputs: How many the last group lacks.
        dtype: The original weight's.

    Raises:
        ValueError: When it is used, if the shapes of its arrays do not fit one another.
        TypeError: When it is used, if they have other dtypes.

    Examples:
        >>> import jax.numpy as jnp
        >>> weight = quantize_weight(jnp.array([[-4.0, 0.5, 3.0]]), bits=4)
        >>> print(weight.shape, weight.values.view(jnp.uint8).tobytes().hex(), weight.scales)
        (1, 3) 1806 [[0.5]]
    """

    values: jax.Array
    scales: jax.Array
    bits: int = field(metadata=_STATIC)
    group_size: int = field(metadata=_STATIC)
    input_axis: int = field(metadata=_STATIC)
    missing_inputs: int = field(metadata=_STATIC)
    dtype: np.dtype = field(metadata=_STATIC)

    @property
    def shape(self) -> tuple[int, ...]:
        """The original weight's or, inside `scan` or `shard_map`, that of this part of it."""
        *leading, outputs, groups = self.scales.shape
        inputs = groups * self.group_size - self.missing_inputs
        return (*leading, outputs, inputs) if self.input_axis == -1 else (*leading, inputs, outputs)

    @property
    def ndim(self) -> int:
        return len(self.scales.shape)

    @property
    def nbytes(self) -> int:
        return self.values.size + 2 * self.scales.size

    def dequantize(self, dtype: Any = None) -> jax.Array:
        """The weight as floats, in its original shape and by default its original dtype.

        Only float32 and float64 hold every value exactly.
        """
        check_leaves("the weight", self)
        dtype = checks.float_dtype("dtype", self.dtype if dtype is None else dtype)
        return _jitted_dequantize(self, dtype)


def check_leaves(name: str, weight: QuantizedWeight) -> None:
    """They may have been cast, split or restored since they were made."""
    values, scales = weight.values, weight.scales
    checks.require_array(f"the values of {name}", values)
    checks.require_array(f"the scales of {name}", scales)
    if values.dtype != np.int8 or scales.dtype != jnp.bfloat16:
        raise TypeError(
            f"{name} must have int8 values and bfloat16 scales, got {values.dtype} and"
            f" {scales.dtype}"
        )
    checks.rank(f"the scales of {name}", scales, "...", "out", "groups")
    expected = *scales.shape[:-1], (weight.shape[weight.input_axis] * weight.bits + 7) // 8
    why = f"{weight.bits} bits in groups of {weight.group_size}"
    checks.shape(f"the values of {name}", values, expected, why, scales=scales)


def by_outputs(weight: QuantizedWeight, dtype: Any) -> jax.Array:
    """As floats, `[..., out, in]`."""
    layout = weight_formula.Layout(weight.bits, weight.group_size, weight.shape[weight.input_axis])
    return weight_formula.dequantize(weight.values, weight.scales, layout).astype(dtype)


@partial(jax.jit, static_argnums=1)
def _jitted_dequantize(weight: QuantizedWeight, dtype: np.dtype) -> jax.Array:
    spec = PartitionSpec(*spec_of(weight.values))
    floats = automatically_sharded(partial(by_outputs, dtype=dtype), spec, weight)
    return floats.swapaxes(weight.input_axis, -1)


@takes_wrapped_arrays
def quantize_weight(
    weight: Array, bits: int = 4, *, group_size: int | None = None, input_axis: int = -1
) -> QuantizedWeight:
    """A weight in 4 or 8 bits, for `linear` or `grouped_matmul`.

    Each group of neighbouring inputs has a scale, which is chosen among several for the least
    squared error. In that sum the group's largest value counts five times. A group that holds an
    infinity or a NaN becomes NaN. No gradient reaches the weight or its scales.

    Args:
        weight: `[..., out, in]` for `linear`, or `[..., in, out]` for `grouped_matmul`.
        bits: 4 or 8.
        group_size: None means 32 for 4 bits, and 128 for 8. With the scales, a value then takes
            4.5 or 8.125 bits. The last group may be short. The CPU's kernels take multiples of 32.
        input_axis: -1 for `linear`, and -2 for `grouped_matmul`.

    Returns:
        A `QuantizedWeight`.

    Raises:
        ValueError: `weight` has fewer than two axes, or an option is wrong.
        TypeError: `weight` is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> packed = quantize_weight(jnp.array([[-4.0, 0.5, 3.0]]), bits=4)
        >>> print(packed.dequantize(), packed.nbytes)
        [[-4.   0.5  3. ]] 4
    """
    checks.floats(weight=weight)
    checks.rank("weight", weight, "...", "rows", "columns")
    bits = checks.whole("bits", bits)
    if bits not in _GROUP_SIZES:
        raise ValueError(f"bits must be 4 or 8, got {bits}")
    size = _GROUP_SIZES[bits] if group_size is None else checks.count("group_size", group_size)
    axis = checks.whole("input_axis", input_axis)
    if axis not in (-1, -2, weight.ndim - 1, weight.ndim - 2):
        raise ValueError(f"input_axis must be -1 or -2, one of the last two axes, got {axis}")
    return _jitted_quantize(weight, bits, size, axis if axis < 0 else axis - weight.ndim)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _jitted_quantize(weight: jax.Array, bits: int, group_size: int, axis: int) -> QuantizedWeight:
    rows = jax.lax.stop_gradient(weight).swapaxes(axis, -1)
    inputs = rows.shape[-1]
    quantize = partial(
        weight_formula.quantize, layout=weight_formula.Layout(bits, group_size, inputs)
    )
    spec = PartitionSpec(*spec_of(rows)[:-1], None)
    values, scales = automatically_sharded(quantize, (spec, spec), rows)
    return QuantizedWeight(
        values, scales, bits, group_size, axis, -inputs % group_size, weight.dtype
    )
