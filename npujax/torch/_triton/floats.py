"""Gives the interpreter real bfloat16 and float8.

It holds them as unsigned integers, and so would add and multiply their bits. It also rounds float32
to bfloat16 towards zero.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

_FLOATS = {"bf16": jnp.bfloat16, "fp8e4nv": jnp.float8_e4m3fn, "fp8e5": jnp.float8_e5m2}
_OTHERS = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64, "int1": np.bool_}
_DTYPES = {name: np.dtype(dtype) for name, dtype in (_FLOATS | _OTHERS).items()}
_DTYPES |= {name: np.dtype(name) for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES[1:]}
_POINTER = np.dtype(np.uint64)

_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store


def patch() -> None:
    interpreter._get_np_dtype = _numpy_dtype
    interpreter._convert_float = _converted
    InterpreterBuilder.create_masked_load = _load_bits
    InterpreterBuilder.create_masked_store = _store_bits
    InterpreterBuilder.create_fma = _fused_multiply_add
    InterpreterBuilder.get_bf16 = lambda self, value: TensorHandle(
        np.array([value], jnp.bfloat16), tl.bfloat16
    )
    ReduceOps.sum = lambda self, x: self.to_tensor(
        _widened(x.handle).sum(self.axis, keepdims=self.keep_dims), x.dtype
    )
    ScanOps.cumsum = lambda self, x: [self.to_tensor(_widened(x.handle).cumsum(self.axis), x.dtype)]


def _numpy_dtype(dtype: Any) -> np.dtype:
    if dtype.scalar.is_ptr():
        return _POINTER
    if dtype.scalar.name not in _DTYPES:
        raise NotImplementedError(f"a card has no {dtype.scalar.name}")
    return _DTYPES[dtype.scalar.name]


def _converted(values: np.ndarray, source: Any, target: Any, rounding: Any) -> np.ndarray:
    """To nearest with ties to even, unless `rounding` says otherwise. Float8 saturates."""
    dtype, exact = _numpy_dtype(target), values.astype(np.float32 if source.is_bf16() else float)
    if target.is_fp8():
        most = float(jnp.finfo(dtype).max)
        exact = exact.clip(-most, most)
    nearest = exact.astype(dtype)
    if rounding != ir.ROUNDING_MODE.RTZ:
        return nearest
    has_grown = np.abs(nearest.astype(float)) > np.abs(exact)
    return (_bits(nearest) - has_grown).view(dtype)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def _widened(handle: Any) -> np.ndarray:
    """A sum in 16 bits, taken one term after another, would stall."""
    is_narrow = handle.dtype.is_floating() and handle.data.itemsize < 4
    return handle.data.astype(np.float32) if is_narrow else handle.data


def _fused_multiply_add(self: Any, x: Any, y: Any, z: Any) -> Any:
    total = _widened(x) * _widened(y) + _widened(z)
    return TensorHandle(total.astype(z.data.dtype), z.dtype.scalar)


# The interpreter's C++ reads arrays through Python's buffers, which cannot hold these dtypes.


def _load_bits(self: Any, pointers: Any, mask: Any, other: Any, *hints: Any, **named: Any) -> Any:
    dtype = pointers.get_element_ty()
    if dtype.name not in _FLOATS:
        return _load(self, pointers, mask, other, *hints, **named)
    numpy_dtype = _numpy_dtype(dtype)
    fill = _bits(np.zeros(pointers.data.shape, numpy_dtype) if other is None else other.data)
    bits = interpreter._interpreter.load(pointers.data, mask.data, fill, fill.dtype)
    return TensorHandle(bits.view(numpy_dtype), dtype)


def _store_bits(self: Any, pointers: Any, value: Any, *others: Any) -> None:
    if value.dtype.name in _FLOATS:
        value = TensorHandle(_bits(value.data), value.dtype)
    _store(self, pointers, value, *others)
