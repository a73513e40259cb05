"""The scales and offsets of a quantized cache, in Ascend's attention for inference.

A key or a value is `(stored + offset) * scale`. It is stored as int8, or as 4 bits in int32.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from npujax._ascend.common.ascend_checks import are_both_given, require_mode
from npujax._ascend.common.out import read
from npujax._ascend.quantization import nibbles
from npujax._core import checks

DTYPES = np.dtype(np.int8), np.dtype(np.int32)
_BY_CHANNEL, _BY_TOKEN = 0, 1


class Given(NamedTuple):
    """Those of the keys or of the values, as a caller has them."""

    scale: Any
    offset: Any
    mode: int
    scale_name: str
    offset_name: str


class Side(NamedTuple):
    """Each array is `[1, 1, K, D]` or `[1, 1, 1, 1]`. By token it is `[B, S]`."""

    scale: Any
    offset: Any


def separate(**arguments: Any) -> tuple[Given, Given] | None:
    """From the keys' scale, offset and mode and then the values', under the caller's names."""

    def given(scale_name: str, offset_name: str, mode_name: str) -> Given:
        scale, offset = read(arguments[scale_name], arguments[offset_name])
        mode = require_mode(mode_name, arguments[mode_name], _BY_CHANNEL, _BY_TOKEN)
        return Given(scale, offset, mode, scale_name, offset_name)

    names = list(arguments)
    keys, values = given(*names[:3]), given(*names[3:])
    if (keys.mode, values.mode) == (_BY_TOKEN, _BY_CHANNEL):
        raise ValueError(f"where {names[2]} is 1, {names[5]} must be 1 too")
    has_scales = are_both_given(**{side.scale_name: side.scale for side in (keys, values)})
    has_offsets = are_both_given(**{side.offset_name: side.offset for side in (keys, values)})
    if has_offsets and not has_scales:
        raise ValueError(f"{keys.offset_name} needs {keys.scale_name}")
    return (keys, values) if has_scales else None


def stacked(scale: Any, offset: Any, mode: Any) -> tuple[Given, Given] | None:
    """From the older arguments, which hold the keys' and then the values' on a first axis of 2."""
    mode = require_mode("antiquant_mode", mode, 0, 1)
    named = dict(zip(["antiquant_scale", "antiquant_offset"], read(scale, offset), strict=True))
    if scale is None:
        if offset is not None:
            raise ValueError("antiquant_offset needs antiquant_scale")
        return None
    for name, array in named.items():
        if array is not None:
            checks.floats(**{name: array})
            checks.shape(name, array, (2, *array.shape[1:]), "the keys' and then the values'")

    def of_side(side: int) -> Given:
        scale, offset = (None if array is None else array[side] for array in named.values())
        return Given(scale, offset, mode, *named)

    return of_side(0), of_side(1)


def checked(given: Given, batch: int, heads: int, width: int) -> Side:
    scale, offset, mode, scale_name, offset_name = given
    checks.floats(**{scale_name: scale})
    if offset is not None:
        checks.alike(**{scale_name: scale, offset_name: offset})
    if mode == _BY_TOKEN:
        shape = scale.shape[-2:]
        fits = scale.shape[:-1] in ((batch,), (1, batch))
        expected = f"[B, Sk] or [1, B, Sk] in mode 1, with a B of {batch}"
    else:
        shape = (1, 1, 1, 1) if scale.size == 1 else (1, 1, heads, width)
        spellings = _without_ones((heads, width)), _without_ones((heads * width,))
        fits = scale.size == 1 or _without_ones(scale.shape) in spellings
        expected = f"one number, or one for each of the [K, D] = {[heads, width]} channels"
    if not fits:
        raise ValueError(f"{scale_name} must be {expected}, got shape {scale.shape}")
    return Side(scale.reshape(shape), None if offset is None else offset.reshape(shape))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def is_by_token(side: Side) -> bool:
    return side.scale.ndim == 2


def as_int8(stored: jax.Array) -> jax.Array:
    """Its last axis is `D`."""
    return nibbles.unpacked(stored) if stored.dtype == np.int32 else stored


def for_rows(side: Side, rows: int) -> Side:
    """To broadcast against `[B, rows, K, D]`. A token that has no scale gets NaN."""
    if not is_by_token(side):
        return side

    def fitted(numbers: jax.Array) -> jax.Array:
        missing = (0, 0), (0, max(rows - numbers.shape[1], 0))
        return jnp.pad(numbers[:, :rows], missing, constant_values=jnp.nan)[:, :, None, None]

    return jax.tree.map(fitted, side)


def widened(stored: jax.Array, side: Side, dtype: np.dtype) -> jax.Array:
    """Of `[B, S, K, D]`."""
    scale, offset = for_rows(side, stored.shape[1])
    values = as_int8(stored).astype(dtype)
    return (values if offset is None else values + offset.astype(dtype)) * scale.astype(dtype)
