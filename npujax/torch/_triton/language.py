"""What triton-ascend adds to Triton's language."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton import _utils
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle


def patch() -> None:
    tl.insert_slice, tl.extract_slice, tl.get_element = insert_slice, extract_slice, get_element
    # A block may have any size.
    _utils.is_power_of_two = lambda size: True
    TritonSemantic.arange = _arange


def _arange(self: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
    if not (isinstance(start, int) and isinstance(end, int)):
        raise ValueError("the arguments of arange must be tl.constexpr")
    if not 0 <= start < end < 2**31:
        raise ValueError(f"arange needs 0 <= start < end < 2**31, got {start} and {end}")
    return _block(np.arange(start, end, dtype=np.int32), tl.int32)


def _block(values: np.ndarray, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))


def _window(
    whole: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]
) -> tuple[slice, ...]:
    shape = whole.handle.data.shape
    if not len(offsets) == len(sizes) == len(strides) == len(shape):
        raise ValueError(f"a slice of {shape} needs an offset, a size and a stride for each axis")
    window = []
    for length, *numbers in zip(shape, offsets, sizes, strides, strict=True):
        offset, size, stride = map(int, numbers)
        last = offset + (size - 1) * stride
        if not 0 <= offset <= last < length:
            raise ValueError(f"a slice from {offset} to {last} does not fit an axis of {length}")
        window.append(slice(offset, last + 1, stride))
    return tuple(window)


def extract_slice(
    ful: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]
) -> Any:
    return _block(ful.handle.data[_window(ful, offsets, sizes, strides)], ful.dtype)


def insert_slice(
    ful: Any, sub: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]
) -> Any:
    """A copy of `ful`, with `sub` in that place."""
    values, window = ful.handle.data.copy(), _window(ful, offsets, sizes, strides)
    if (sub.dtype, sub.handle.data.shape) != (ful.dtype, values[window].shape):
        raise ValueError(f"sub must be {ful.dtype} of shape {values[window].shape}, got {sub.type}")
    values[window] = sub.handle.data
    return _block(values, ful.dtype)


def get_element(src: Any, indice: Sequence[Any]) -> Any:
    ones = [1] * len(indice)
    value = src.handle.data[_window(src, indice, ones, ones)]
    return tl.tensor(TensorHandle(value.reshape(1), src.dtype), src.dtype)
