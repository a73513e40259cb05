"""The numbers by which Ascend's operators take a dtype, where a schema says `int`."""

from typing import Any

import jax.numpy as jnp
import numpy as np

NAMES = {
    # PyTorch's own. A `torch.dtype` arrives as its number.
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    23: "float8_e5m2",
    24: "float8_e4m3fn",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
_QUANTIZED = {12: "int8", 13: "uint8", 14: "int32"}  # PyTorch's qint8, quint8 and qint32.
_FLOAT8 = {44: "float8_e8m0fnu", 291: "float8_e5m2", 292: "float8_e4m3fn", 293: "float8_e8m0fnu"}
_LACKING = {
    16: "quint4x2",
    45: "float4",
    285: "int4",
    290: "hifloat8",
    296: "float4",
    297: "float4",
}


def name_of(value: Any) -> str:
    """From a number or any of JAX's spellings of a dtype. It is empty for anything else."""
    if type(value) is int or isinstance(value, np.integer):
        return (NAMES | _QUANTIZED | _FLOAT8 | _LACKING).get(int(value), "")
    try:
        return jnp.dtype(value).name if isinstance(value, str | type | np.dtype) else ""
    except TypeError:
        return ""


def is_four_bits(value: Any) -> bool:
    """Whether it is PyTorch's `quint4x2`, by which Ascend means eight values in an int32."""
    return name_of(value) == "quint4x2" or (isinstance(value, str) and value == "quint4x2")


def require_int8(name: str, value: Any) -> None:
    """For an operator that has other quantized types on a card. None means int8."""
    if name_of(value).startswith("float8") or is_four_bits(value):
        raise NotImplementedError(f"a {name} of {name_of(value) or value} is not implemented")
    checked(name, "int8" if value is None else value, "int8")


def checked(name: str, value: Any, *allowed: str) -> np.dtype:
    found = name_of(value)
    if found.startswith(tuple(_LACKING.values())):
        raise NotImplementedError(f"a {name} of {found} is not implemented, got {value!r}")
    if found not in allowed:
        raise TypeError(f"{name} must be {' or '.join(allowed)}, got {found or repr(value)}")
    return jnp.dtype(found)
