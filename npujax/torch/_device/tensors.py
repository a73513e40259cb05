"""Methods of `Tensor` that lose the device's index, and legacy types such as `FloatTensor`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, TypedStorage, UntypedStorage

from npujax.torch import _private
from npujax.torch._device import devices, memory

_new, _new_tensor, _type = Tensor.new, Tensor.new_tensor, Tensor.type


class _LegacyType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        device = torch.device("npu", devices.index_of(device))
        return memory.empty(cls.dtype, device).new(*args)

    def __instancecheck__(cls, instance: Any) -> bool:
        is_on_npu = isinstance(instance, Tensor) and devices.is_npu(instance.device)
        return is_on_npu and instance.dtype == cls.dtype


def _legacy_type(name: str) -> _LegacyType:
    members = {"__module__": "torch.npu", "dtype": getattr(torch, name).dtype, "is_npu": True}
    return _LegacyType(name, (), members)


KINDS = "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"
LEGACY_TYPES = {f"{kind}Tensor": _legacy_type(f"{kind}Tensor") for kind in KINDS}
# `Tensor.type` also takes these names. `transfer_to_npu` adds CUDA's.
BY_FULL_NAME = {f"torch.npu.{name}": legacy for name, legacy in LEGACY_TYPES.items()}


def replace_method(name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(Tensor, name)

    @wraps(original)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Under a mode `torch.compile` looks in here, and cannot follow a call of the original.
        if torch.compiler.is_dynamo_compiling():
            return getattr(self, name)(*args, **kwargs)
        return replacement(self, *args, **kwargs)

    setattr(Tensor, name, method)
    _private.transfer.show_tensor_methods_to_dynamo()
    if original in _private.device.LAZY_PARAMETERS_METHODS:
        _private.device.LAZY_PARAMETERS_METHODS.append(method)


def patch() -> None:
    for name, method in {"new": new, "new_tensor": new_tensor, "type": to_type}.items():
        replace_method(name, method)


def new(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_a_view = bool(args) and isinstance(args[0], Tensor | UntypedStorage | TypedStorage)
    if self.device.type != "npu" or is_a_view:
        return _new(self, *args, **kwargs)
    # PyTorch's own would make it on `npu:0`, and count against that device's memory.
    device = kwargs.pop("device", None) or self.device
    return _new(memory.empty(self.dtype, "cpu"), *args, **kwargs).to(device)


def new_tensor(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("device") is None and self.device.type == "npu":
        kwargs["device"] = self.device
    return _new_tensor(self, *args, **kwargs)


def to_type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    legacy = BY_FULL_NAME.get(dtype) if isinstance(dtype, str) else dtype
    if dtype is None:
        return _type(self)
    if not isinstance(legacy, _LegacyType):
        return _type(self, dtype, *args, **kwargs)
    index = devices.index_of(self.device if self.device.type == "npu" else None)
    return self.to(torch.device("npu", index), legacy.dtype, *args, **kwargs)
