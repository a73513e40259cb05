"""`torch.npu`, which is also `torch_npu.npu`."""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from npujax.torch._device import devices, generators, tensors

from . import amp, memory, random, streams, utils
from .markers import mstx
from .memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
)
from .random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from .streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

globals().update(tensors.LEGACY_TYPES)

# Ascend's memory layouts and compilers change no value, so these settings have no effect. Nor does
# HF32, which a card may use and need not: the stand-in keeps float32.
config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False)
conv = aclnn = SimpleNamespace(allow_hf32=True)
_compile_mode = SimpleNamespace(jit_compile=False)


def set_compile_mode(jit_compile: bool = False) -> None:
    _compile_mode.jit_compile = jit_compile


def is_jit_compile_false() -> bool:
    return not _compile_mode.jit_compile


def set_option(option: dict[str, str]) -> None: ...


def init() -> None: ...


def is_available() -> bool:
    return devices.count() > 0


def is_initialized() -> bool:
    return True


def is_current_stream_capturing() -> bool:
    return False


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


is_autocast_enabled = partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = partial(torch.set_autocast_dtype, "npu")


def device_count() -> int:
    return devices.count()


def current_device() -> int:
    return devices.current()


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        devices.set_current(devices.index_of(device))


class device:
    """A context in which another device is the current one."""

    def __init__(self, device: Any) -> None:
        self.device = device

    def __enter__(self) -> None:
        self.previous = current_device()
        set_device(self.device)

    def __exit__(self, *exception: Any) -> None:
        set_device(self.previous)


def device_of(tensor: torch.Tensor) -> device:
    return device(tensor.device if tensor.device.type == "npu" else None)


def synchronize(device: Any = None) -> None:
    devices.index_of(device)


class _DeviceProperties(NamedTuple):
    name: str
    total_memory: int  # The host's.


def get_device_name(device_name: Any = None, *, device: Any = None) -> str:
    return f"npujax stand-in {devices.index_of(device if device_name is None else device_name)}"


def get_device_properties(device_name: Any = None) -> _DeviceProperties:
    return _DeviceProperties(get_device_name(device_name), mem_get_info(device_name)[1])


def get_device_capability(device: Any = None) -> tuple[int, ...] | None:
    """As on a card, it is what `TORCH_NPU_DEVICE_CAPABILITY` says, such as 8.0, or else None."""
    setting = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
    return tuple(map(int, setting.split("."))) if setting else None


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return tuple(generators.DEFAULTS[: devices.count()])
    raise AttributeError(f"the npujax stand-in for torch_npu has no torch.npu.{name}")
