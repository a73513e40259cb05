"""Loads the C++ kernels, and calls them from an XLA program or on NumPy's own memory."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from npujax import _cpu

# In the order of `Dtype` in call.h.
DTYPES = tuple(
    np.dtype(kind)
    for kind in (
        jnp.float32,
        jnp.bfloat16,
        jnp.float16,
        np.int32,
        np.int64,
        bool,
        np.int8,
        np.uint8,
        jnp.float8_e4m3fn,
        jnp.float8_e5m2,
    )
)
_MESSAGE_BYTES = 256

Named = dict[str, Any]


class Run(Protocol):
    """Runs the C++ `kernel`, which finds its arrays and `numbers` by their names.

    It reads `inputs`, reads and rewrites `updates`, and writes `results`, which are given as
    `jax.ShapeDtypeStruct`s. Returned are the new `updates` and then the `results`. An entry that is
    None is absent in the kernel, which asks for it with `call.Optional`, and comes back as None.
    """

    def __call__(
        self,
        kernel: str,
        *,
        inputs: Named,
        updates: Named | None = None,
        results: Named | None = None,
        **numbers: float,
    ) -> tuple[Any, ...]: ...


class KernelsMissingError(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. To build them, install a C++17 compiler (GCC or Clang) and then npujax"
            " again; with NPUJAX_REQUIRE_KERNELS=1, pip stops at a failed build and shows why"
        )


@cache
def _library(instruction_set: str) -> ctypes.CDLL:
    # An editable install has two folders: the source, and the one that holds what was built.
    paths = [Path(folder, f"libkernels_{instruction_set}.so") for folder in _cpu.__path__]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        raise KernelsMissingError(
            f"the CPU kernels were not built for the npujax in {Path(__file__).parent.parent}: it"
            " was installed without a working C++ compiler, or was not installed"
        )
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsMissingError(f"the CPU kernels cannot be loaded: {error}") from None
    library.npujax_instruction_sets.restype = ctypes.c_char_p
    library.npujax_multiplies_bfloat16.restype = ctypes.c_bool
    library.npujax_is_amd_with_bfloat16.restype = ctypes.c_bool
    library.npujax_has_vnni.restype = ctypes.c_bool
    handler = jax.ffi.pycapsule(library.npujax_run_for_xla)
    jax.ffi.register_ffi_target(f"npujax_{instruction_set}", handler, platform="cpu")
    return library


def register_with_xla() -> None:
    """Loads each library that this CPU can run, as a program compiled earlier may call any."""
    with suppress(KernelsMissingError):
        for instruction_set in instruction_sets():
            _library(instruction_set)


def instruction_sets() -> list[str]:
    """Those that this CPU can run, from the narrowest. It may raise `KernelsMissingError`."""
    return _library("baseline").npujax_instruction_sets().decode().split()


def multiplies_bfloat16() -> bool:
    """Whether this CPU has instructions for that. It may raise `KernelsMissingError`."""
    return _library("baseline").npujax_multiplies_bfloat16()


def is_amd_with_bfloat16() -> bool:
    """Whether it is also AMD's. There the AVX-512 kernels' products use those instructions."""
    return _library("baseline").npujax_is_amd_with_bfloat16()


def has_vnni() -> bool:
    """Whether it has AVX-512's dot product of bytes, which the AVX-512 kernels then use."""
    return _library("baseline").npujax_has_vnni()


def _given(named: Named | None) -> Named:
    return {name: value for name, value in (named or {}).items() if value is not None}


def _absent(*groups: Named | None) -> list[str]:
    return [name for named in groups for name, value in (named or {}).items() if value is None]


def run_in_xla(instruction_set: str, kept: Sequence[jax.Array]) -> Run:
    """Updates are made in place, but for those of `kept` arrays, which XLA would first copy."""
    _library(instruction_set)

    def run(
        kernel: str,
        *,
        inputs: Named,
        updates: Named | None = None,
        results: Named | None = None,
        **numbers: float,
    ) -> tuple[Any, ...]:
        updated = _given(updates)
        operands = updated | _given(inputs)
        outputs = {f"new_{name}": array for name, array in (updates or {}).items()}
        outputs |= results or {}
        written = _given(outputs)
        in_place = [i for i, a in enumerate(updated.values()) if not any(a is k for k in kept)]
        names = *operands, *written, *numbers, *_absent(updates, inputs, outputs)
        call = jax.ffi.ffi_call(
            f"npujax_{instruction_set}",
            [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in written.values()],
            input_output_aliases={i: i for i in in_place},
            vmap_method="sequential",
        )
        values = call(
            *operands.values(),
            kernel=kernel,
            names="".join(f"{name}\0" for name in names),
            numbers=np.array([*numbers.values()], np.float64),
        )
        by_name = dict(zip(written, values, strict=True))
        return tuple(by_name.get(name) for name in outputs)

    return run


class _Array(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_int64),
        ("dtype", ctypes.c_uint8),
    )


class _Number(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_double))


class _Status(IntEnum):
    """As in entry.cc."""

    DONE = 0
    OUT_OF_MEMORY = 1
    FAILED = 2


def run_on_host(instruction_set: str) -> Run:
    """For contiguous NumPy arrays. Updates are written to their own memory."""
    library = _library(instruction_set)

    def run(
        kernel: str,
        *,
        inputs: Named,
        updates: Named | None = None,
        results: Named | None = None,
        **numbers: float,
    ) -> tuple[Any, ...]:
        outputs = {f"new_{name}": array for name, array in (updates or {}).items()}
        for name, result in (results or {}).items():
            outputs[name] = None if result is None else np.empty(result.shape, result.dtype)
        named = _given(updates) | _given(inputs) | _given(outputs)
        arrays = [
            _Array(name.encode(), array.ctypes.data, array.size, DTYPES.index(array.dtype))
            for name, array in named.items()
        ]
        arrays += [_Array(name.encode()) for name in _absent(updates, inputs, outputs)]
        values = [_Number(name.encode(), value) for name, value in numbers.items()]
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        status = library.npujax_run_on_host(
            kernel.encode(),
            (_Array * len(arrays))(*arrays),
            len(arrays),
            (_Number * len(values))(*values),
            len(values),
            _usable_cores(),
            message,
            _MESSAGE_BYTES,
        )
        if status == _Status.OUT_OF_MEMORY:
            raise MemoryError(f"the kernel {kernel} could not allocate its scratch memory")
        if status == _Status.FAILED:
            raise RuntimeError(f"npujax's {kernel} failed: {message.value.decode()}")
        return tuple(outputs.values())

    return run


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
