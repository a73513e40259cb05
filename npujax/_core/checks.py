"""Checks of arrays, numbers, flags and indices, and their messages.

Most run at every call, and a small operator takes only microseconds, so they are kept cheap.
"""

import math
import numbers
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array | np.ndarray
Number = float | np.number | Array
Indices = Array | np.integer | int | Sequence[Any]
# A checked number: a Python double or, if it came from JAX, a 0-d array of the widest float.
Scalar = float | jax.Array

FLOATS = frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
_ARRAYS = jax.Array, np.ndarray, np.generic
FLOAT_NAMES = "float32, float16, bfloat16 or float64"


class Shaped(Protocol):
    """An array, or a value that stands for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def ndim(self) -> int: ...


class Default(float):
    """A number in a signature, which can be told from the same number that a caller passed."""


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_static(*sizes: object) -> bool:
    """Whether no size is one of `jax.export`'s symbols."""
    return all(isinstance(size, int) for size in sizes)


def dtype_of(value: Array) -> np.dtype:
    """The dtype that JAX will see: with x64 off, float64 is float32."""
    return jax.dtypes.canonicalize_dtype(value.dtype)


def compute_dtype(*arrays: Array | None) -> np.dtype:
    """The dtype to compute in: float64 if any array has it, else float32."""
    for a in arrays:
        if a is not None and a.dtype == _DOUBLE:
            return dtype_of(a)
    return _SINGLE


def is_array(value: object) -> bool:
    # Only a traced `Ref` passes for an array, and asking whether anything is one is slow.
    return isinstance(value, _ARRAYS) and not (is_traced(value) and isinstance(value, jax.Ref))


def _describe(value: Any) -> str:
    return str(value.dtype) if is_array(value) else type(value).__name__


def _refuse_ref(name: str, value: object) -> None:
    if isinstance(value, jax.Ref):
        raise TypeError(f"{name} must be an array, got a jax.Ref; read it with {name}[...]")


def require_array(name: str, value: Any) -> None:
    if not is_array(value):
        _refuse_ref(name, value)
        raise TypeError(f"{name} must be a JAX or NumPy array, got {_describe(value)}")
    if type(value) is np.ma.MaskedArray:
        raise TypeError(f"{name} must not be a masked array; use {name}.filled()")


def arrays(**given: Any) -> None:
    """Of any dtype of numbers or booleans that JAX has."""
    for name, value in given.items():
        require_array(name, value)
        is_numeric = jax.dtypes.issubdtype(value.dtype, np.number) or value.dtype == bool
        if not (is_numeric and value.dtype.isnative and value.dtype != np.longdouble):
            raise TypeError(f"{name} must hold numbers of a dtype that JAX has, got {value.dtype}")


def floats(**arrays: Any) -> None:
    for name, value in arrays.items():
        require_array(name, value)
        if value.dtype not in FLOATS:
            raise TypeError(f"{name} must have dtype {FLOAT_NAMES}, got {value.dtype}")


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        if not is_array(value) and np.dtype(value) in FLOATS:
            return jax.dtypes.canonicalize_dtype(value)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be {FLOAT_NAMES}, got {value!r}")


def shape(
    name: str, value: Shaped, expected: tuple[int, ...], why: str, /, **given: Shaped
) -> None:
    """`given` holds the arrays from which `expected` follows."""
    if value.shape != expected:
        shapes = " and ".join(f"{other} of shape {array.shape}" for other, array in given.items())
        why = ", ".join(filter(None, [why, shapes and f"for {shapes}"]))
        raise ValueError(f"{name} must have shape {expected} ({why}), got {value.shape}")


def alike(**arrays: Any) -> None:
    """Float arrays that all have the shape of the first."""
    floats(**arrays)
    first = next(iter(arrays))
    for name, value in arrays.items():
        if value.shape != arrays[first].shape:
            shape(name, value, arrays[first].shape, f"that of {first}")


def rank(name: str, value: Shaped, *axes: str) -> None:
    """`axes` names each axis. A first one of "..." stands for any number of them."""
    fits = value.ndim >= len(axes) - 1 if axes[0] == "..." else value.ndim == len(axes)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {value.shape}")


def broadcasts(name: str, value: Array, expected: tuple[int, ...], why: str) -> None:
    """Each axis is the expected one or 1, and leading ones may be absent."""
    pairs = zip(reversed(value.shape), reversed(expected), strict=False)
    if value.ndim > len(expected) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"{name} must have shape {expected} ({why}), where any axis may be 1, got {value.shape}"
        )


def same_dtype(name: str, value: Array, other_name: str, other: Array) -> None:
    if value.dtype != other.dtype and dtype_of(value) != dtype_of(other):
        raise TypeError(
            f"{name} must have the dtype of {other_name}, {dtype_of(other)}, got {dtype_of(value)}"
        )


def number(name: str, value: Any) -> Scalar:
    """Any spelling of one real number, as wide as it can be, so that `1 - beta` loses nothing."""
    if type(value) in (float, int) and abs(value) < 1e308:
        return float(value)
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float")
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    if not _is_real(value):
        raise TypeError(f"{name} must be a real number, got {_describe(value)}")
    if value.size != 1:
        raise ValueError(f"{name} must be one number, got an array of shape {value.shape}")
    if isinstance(value, jax.Array):
        return jnp.asarray(value, jax.dtypes.canonicalize_dtype(float)).reshape(())
    return float(value.item())


def require(value: Scalar, holds: Callable[[Any], Any], rule: str) -> Scalar:
    """A checked number of which `holds` is true. Otherwise it is refused or, if traced, NaN."""
    if is_traced(value):
        return jnp.where(holds(value), value, jnp.nan)
    if not holds(float(value)):
        raise ValueError(f"{rule}, got {value}")
    return value


def narrow(value: Scalar, dtype: np.dtype) -> Any:
    """A checked number as an argument of a jitted core, with one signature for every spelling."""
    # A NumPy scalar costs nothing, where `jnp.asarray` would take longer than a small operator.
    return value.astype(dtype) if isinstance(value, jax.Array) else dtype.type(value)


def pack(values: Sequence[Scalar], dtype: np.dtype) -> Array:
    """Checked numbers as one argument. `jit` takes time over each that it is passed."""
    for value in values:
        if not isinstance(value, float):
            return jnp.stack([narrow(value, dtype) for value in values])
    return np.array(values, dtype)


def _require_static(name: str, value: object) -> None:
    if is_traced(value):
        raise TypeError(
            f"{name} must be static, got a traced value; close over it or list it in jax.jit's"
            " static_argnames"
        )


def static_number(name: str, value: Any) -> float:
    if type(value) in (float, int) and abs(value) < 1e308:
        return float(value)
    _require_static(name, value)
    result = number(name, np.asarray(value) if _is_real(value) else value)
    if math.isnan(result):
        raise ValueError(f"{name} must be a number, got nan")
    return float(result)


def whole(name: str, value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    """A static whole number."""
    if type(value) is int and least <= value <= most:
        return value
    result = static_number(name, value)
    if result.is_integer():
        exact = int(np.asarray(value).item())  # A float would round a 64-bit seed.
        if least <= exact <= most:
            return exact
    raise ValueError(f"{name} must be a whole number from {least} to {most}, got {value}")


def count(name: str, value: Any, most: int = 2**31 - 1) -> int:
    return whole(name, value, 1, most)


def whole_numbers(name: str, value: Any) -> tuple[int, ...]:
    """A static list of them."""
    is_an_array = is_array(value) and value.ndim == 1
    if not (is_an_array or isinstance(value, list | tuple)):
        raise TypeError(f"{name} must be a list of whole numbers, got {_describe(value)}")
    return tuple(whole(name, item) for item in value)


def choice(name: str, value: Any, *allowed: str) -> str:
    if not (isinstance(value, str) and value in allowed):
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")
    return value


def mesh_axes(axis_name: Any) -> tuple[Hashable, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, list | tuple) else (axis_name,)
    # `psum` would take an integer for an axis of the array.
    if not all(isinstance(axis, Hashable) and not isinstance(axis, int) for axis in axes):
        raise TypeError(f"axis_name must name one mesh axis or several, got {axis_name!r}")
    return () if axis_name is None else axes


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    _require_static(name, value)
    one = is_array(value) and value.size == 1 and (value.dtype == bool or _is_real(value))
    if not (one or isinstance(value, int)):
        raise TypeError(f"{name} must be True or False, got {_describe(value)}")
    if value not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value}")
    return bool(value)


def _is_real(value: Any) -> bool:
    return is_array(value) and (value.dtype in FLOATS or _is_integer(value))


def _is_integer(value: Array) -> bool:
    return jax.dtypes.issubdtype(value.dtype, np.integer)


def booleans(name: str, value: Any, *also: type) -> None:
    """An array of bool, or of a dtype that is `also` allowed."""
    dtypes = [np.dtype(kind) for kind in (bool, *also)]
    if not (is_array(value) and value.dtype in dtypes) or type(value) is np.ma.MaskedArray:
        _refuse_ref(name, value)
        allowed = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} must be a JAX or NumPy array of {allowed}, got {_describe(value)}")


def integers(name: str, value: Any) -> Array:
    """An array or a list of integers, as an array that is as wide as they were."""
    if not is_array(value):
        _refuse_ref(name, value)
        value = _integers_from_python(name, value)
    if not _is_integer(value):
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    return value


def _integers_from_python(name: str, value: Any) -> Array:
    leaves = jax.tree.leaves(value, is_leaf=lambda leaf: leaf is None)
    try:
        array = jnp.asarray(value) if any(map(is_traced, leaves)) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular list of integers: {error}") from None
    if array.dtype == object:
        raise TypeError(f"{name} must be an array or a list of integers, got {_describe(value)}")
    return array if array.size else array.astype(index_dtype())


def as_int32(value: Array) -> Array:
    """Integers of any dtype. Those that do not fit become the nearest that do, and do not wrap."""
    if value.dtype == np.int32:
        return value
    own, narrowed = jnp.iinfo(value.dtype), jnp.iinfo(np.int32)
    bounds = max(own.min, narrowed.min), min(own.max, narrowed.max)
    return value.clip(*map(value.dtype.type, bounds)).astype(np.int32)


def naturals(name: str, value: Any) -> Array:
    """Integers as int32. Concrete ones must not be negative."""
    array = integers(name, value)
    if not is_traced(array) and (least := np.asarray(array).min(initial=0)) < 0:
        raise ValueError(f"{name} must not be negative, got {least}")
    return as_int32(array)


def lengths(name: str, value: Any, rows: int, of: str) -> Array:
    """Counts of consecutive rows of `of`, as int32. Concrete ones must fit in its `rows`."""
    array = integers(name, value)
    rank(name, array, "count")
    if not is_traced(array) and is_static(rows):
        total = sum(np.asarray(array).tolist())
        if total > rows:
            raise ValueError(f"{name} must total at most the {rows} rows of {of}, got {total}")
    return naturals(name, array)


def indices(value: Any, rows: int) -> Array:
    """Row numbers as an array. Concrete ones are checked against `rows` before they narrow."""
    if not is_array(value):
        # NumPy would turn an integer beyond 64 bits into a float or an object.
        _in_range(rows, *(leaf for leaf in jax.tree.leaves(value) if type(leaf) is int))
    value = integers("indices", value)
    if is_traced(value):
        return value
    host = np.asarray(value)
    if host.size:
        _in_range(rows, int(host.min()), int(host.max()))
    return value if isinstance(value, jax.Array) else host.astype(index_dtype(), copy=False)


def index_dtype() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(int)


def _in_range(rows: int, *indices: int) -> None:
    limit = rows if is_static(rows) else np.iinfo(index_dtype()).max
    for index in indices:
        if not -limit <= index < limit:
            raise IndexError(f"indices holds {index}, out of range for a table of {rows} rows")
