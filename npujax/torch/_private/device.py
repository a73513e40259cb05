"""Registering the device. PyTorch calls its support for a device in Python experimental."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration

_C: Any = torch._C
_parameter: Any = torch.nn.parameter
_OMP_PAUSE_SOFT = 1

DeviceGuard: Any = _C._acc.DeviceGuard
DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1
custom_device_name = _C._get_privateuse1_backend_name
# A lazy module's parameters refuse every other.
LAZY_PARAMETERS_METHODS: list[Any] = _parameter.UninitializedTensorMixin._allowed_methods


def register_device(npu: Any, guard: Any) -> None:
    # PyTorch asks the module for these. Without the first, `torch.utils.checkpoint` would not
    # replay the devices' random numbers.
    npu._initialized, npu._is_in_bad_fork = True, lambda: False
    backend_registration._setup_privateuseone_for_python_backend("npu", npu, device_guard=guard)
    backend_registration._generate_storage_methods_for_privateuse1_backend("npu")
    LAZY_PARAMETERS_METHODS.append(vars(Tensor)["npu"])


def end_threads_before_forks() -> None:
    """The device's operators use the CPU's threads. GNU OpenMP's would hang a forked child."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))


def has_gpu() -> bool:
    """A real one. Under `transfer_to_npu`, all of `torch.cuda` answers for `npu`."""
    return hasattr(_C, "_cuda_getDeviceCount") and _C._cuda_getDeviceCount() > 0


# The current device. C++ takes it to be 0, so a mode spells it out, and must outlast `with` blocks.


def put_mode_at_the_bottom(mode_type: type, is_on: bool) -> None:
    """Out of the way of open `with` blocks, but above a default device, which must stay lowest."""
    stack = [torch.overrides._pop_mode() for _ in range(_C._len_torch_function_stack())]
    stack = [mode for mode in reversed(stack) if not isinstance(mode, mode_type)]
    if is_on:
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        stack.insert(int(default in stack), mode_type())
    for mode in stack:
        torch.overrides._push_mode(mode)


# `DataParallel` calls these, which only a build for CUDA has.


def supply_copies_between_devices(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        setattr(_C, f"_{name}", function)


# The profiler keeps Python's stacks only with an option of this.

ProfilerConfig = _C._profiler._ExperimentalConfig
