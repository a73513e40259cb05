"""`torch.npu`, which is also `torch_npu.npu`."""

from types import SimpleNamespace
from typing import Any

import torch

from npujax.torch import _devices, _memory

from . import amp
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
from .streams import Event, Stream, current_stream, default_stream, stream

# Without this, `torch.utils.checkpoint` would not replay the devices' random numbers.
_initialized = True

# Ascend's memory layouts and compilers change no value, so these settings have no effect.
config = SimpleNamespace(allow_internal_format=False)


def set_compile_mode(jit_compile: bool = False) -> None: ...


def set_option(option: dict[str, str]) -> None: ...


def init() -> None: ...


def empty_cache() -> None: ...


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return _devices.COUNT


def current_device() -> int:
    return _devices.current()


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        _devices.set_current(_devices.index_of(device))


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
    _devices.index_of(device)


def get_device_name(device: Any = None) -> str:
    return f"npujax stand-in {_devices.index_of(device)}"


def memory_allocated(device: Any = None) -> int:
    return _memory.allocated[_devices.index_of(device)]


def max_memory_allocated(device: Any = None) -> int:
    return _memory.peak[_devices.index_of(device)]


def reset_peak_memory_stats(device: Any = None) -> None:
    _memory.peak[_devices.index_of(device)] = memory_allocated(device)


# Nothing is cached, so no more is reserved than is in use.
memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats


def __getattr__(name: str) -> Any:
    raise AttributeError(f"the npujax stand-in for torch_npu has no torch.npu.{name}")
