"""What a device written in C++ would give PyTorch, supplied by changing PyTorch's Python side."""

import ctypes
import threading
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.torch import _devices, _memory


def apply(aten: torch.library.Library, npu: Any) -> None:
    for name, method in _STORAGE_METHODS.items():
        setattr(UntypedStorage, name, method)
    aten.impl("_pin_memory", _pin_memory, "CPU")
    aten.impl("is_pinned", lambda t, device=None: hasattr(t.untyped_storage(), "pinned"), "CPU")
    torch.Generator = Generator  # type: ignore[misc]
    engine = torch.autograd.Variable._execution_engine
    torch.autograd.Variable._execution_engine = _Engine(engine)  # type: ignore[assignment]
    for name in ("device_count", "empty_cache", "synchronize", "memory_allocated"):
        setattr(torch.accelerator, name, getattr(npu, name))
    torch.accelerator.current_device_index = npu.current_device
    torch.accelerator.set_device_index = npu.set_device
    # The transformer layers' inference shortcut uses nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)


def _is_npu(device: Any) -> bool:
    return device is not None and torch.device(device).type == "npu"


# The C++ of these methods would call the device's allocator, which is a null pointer.
def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_npu(kwargs.get("device")):
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    index = _devices.index_of(kwargs.pop("device"))
    return _memory.storage_over(UntypedStorage(*args, **kwargs), index)


def _resize_storage(self: Any, size: int) -> Any:
    if not _is_npu(self.device):
        return torch._C.StorageBase.resize_(self, size)  # type: ignore[attr-defined]
    _memory.make_resizable(self)
    _memory.follow(self, _memory.host_storage(self).resize_(size))
    return self


_STORAGE_METHODS = {
    "__new__": staticmethod(_new_storage),
    "new": lambda self: UntypedStorage(device=self.device),
    "resize_": _resize_storage,
}


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    """The device's memory is the host's, so any copy is as good as a pinned one."""
    copy = tensor.clone()
    copy.untyped_storage().pinned = True  # type: ignore[attr-defined]
    return copy


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: Any = "cpu") -> Any:
        if not _is_npu(device):
            return torch._C.Generator(device)
        generator = super().__call__()
        generator.device = torch.device("npu", _devices.index_of(device))
        return generator


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """`torch.Generator`. One for `npu` is a CPU generator under another label."""

    device = torch.device("cpu")


_backward = threading.local()


class DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        # C++ calls this while it unwinds from an error in a backward pass, where a failure aborts
        # the process, and a pending exception fails any call. So the exception is set aside.
        try:
            ctypes.pythonapi.PyErr_Occurred()
        except BaseException as error:
            _backward.error = error
        return torch._C._autograd.DeviceType.PrivateUse1


class _Engine:
    """Autograd's engine on the calling thread: it would have no thread for `npu:1`."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self.engine.run_backward(*args, **kwargs)
        except SystemError:  # An error with no exception: the guard has it.
            if not hasattr(_backward, "error"):
                raise
        raise vars(_backward).pop("error")
