"""Pinned memory. The device's memory is the host's, so pinning only marks a storage."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def register(aten: torch.library.Library) -> None:
    aten.impl("_pin_memory", lambda tensor, device=None: _pinned(tensor.clone()), "CPU")
    aten.impl("is_pinned", lambda tensor, device=None: is_pinned(tensor), "CPU")
    # Every factory ends in one of these, whose own kernels would ask the device for an allocator.
    # C++ calls them too, in `DistributedDataParallel`.
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        original = torch.library.get_kernel(op, "CPU")
        aten.impl(op, partial(_allocate, original), "CPU", with_keyset=True)


def _allocate(original: Any, /, *args: Any, pin_memory: bool | None = None, **kwargs: Any) -> Any:
    tensor = original.call_boxed(*args, **kwargs)
    return _pinned(tensor) if pin_memory else tensor


def _pinned(tensor: Tensor) -> Tensor:
    pin(tensor.untyped_storage())
    return tensor


def pin(storage: Any) -> Any:
    storage.pinned = True
    return storage


def is_pinned(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")
