"""What Ascend does to a quantized product's sums, and the int64 in which it packs a scale.

That int64 has a float32's bits in its low half, a signed offset in bits 37 to 45, and bit 46 set.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._ops.quantization.formula import saturated

_TOP_19_BITS = np.uint32(0xFFFFE000)


class Epilogue(NamedTuple):
    """Each array broadcasts against the sums, or is None."""

    scale: Any = None
    token_scale: Any = None
    bias: Any = None  # Integers are added before the scales, and floats after.
    offset: Any = None


def finished(sums: jax.Array, epilogue: Epilogue, dtype: np.dtype) -> jax.Array:
    scale, token_scale, bias, offset = (
        None if array is None else jnp.expand_dims(array, range(sums.ndim - array.ndim))
        for array in epilogue
    )
    if bias is not None and bias.dtype == np.int32:
        sums, bias = sums + bias.astype(sums.dtype), None
    if dtype == np.int32:
        return sums
    result = sums.astype(jnp.float32)
    for factor in (scale, token_scale):
        result = result if factor is None else result * factor.astype(jnp.float32)
    for addend in (bias, offset):
        result = result if addend is None else result + addend.astype(jnp.float32)
    return saturated(result, dtype) if dtype == np.int8 else result.astype(dtype)


def scale_and_offset(
    name: str, scale: Any, offset: Any, *, has_token_scale: bool, operand: Any, result: np.dtype
) -> tuple[Any, Any]:
    """As a card applies them, which is in 19 and 9 bits wherever it packs them."""
    checks.arrays(**{name: scale})
    if scale.dtype in (np.int64, np.uint64):
        if offset is not None:
            raise ValueError(f"an int64 {name} holds its own offset, so offset must be None")
        with jax.enable_x64():
            scale, offset = unpacked(scale)
        return scale, offset if result == np.int8 else None
    if scale.dtype not in checks.FLOATS:
        raise TypeError(
            f"{name} must hold floats, or int64 (which jax.jit keeps only with x64 on), got"
            f" {scale.dtype}"
        )
    is_exact = has_token_scale or (operand == np.int8 and result == jnp.bfloat16)
    if is_exact or scale.dtype.itemsize == 2:
        return scale, offset
    return _narrowed(scale, offset)


def _cut(scale: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(scale.astype(jnp.float32), jnp.uint32) & _TOP_19_BITS


def _in_nine_bits(offset: jax.Array) -> jax.Array:
    return jnp.clip(jnp.rint(offset.astype(jnp.float32)), -256, 255)


@jax.jit
def _narrowed(scale: jax.Array, offset: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
    cut = lax.bitcast_convert_type(_cut(scale), jnp.float32)
    return cut, None if offset is None else _in_nine_bits(offset)


@jax.jit
def packed(scale: jax.Array, offset: jax.Array | None) -> jax.Array:
    """It needs x64."""
    bits = _cut(scale).astype(jnp.int64) | (1 << 46)
    if offset is None:
        return bits
    return bits | ((_in_nine_bits(offset).astype(jnp.int64) & 0x1FF) << 37)


@jax.jit
def unpacked(bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """It needs x64."""
    scale = lax.bitcast_convert_type(bits.astype(jnp.uint32) & _TOP_19_BITS, jnp.float32)
    offset = (bits.astype(jnp.int64) << 18) >> 55  # The first shift makes bit 45 the sign.
    return scale, offset.astype(jnp.float32)
