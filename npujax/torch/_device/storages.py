"""The methods of a storage whose C++ would call the device's allocator, a null pointer."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from npujax.torch._device import devices, memory, usage
from npujax.torch._device.tensors import KINDS
from npujax.torch._private.memory import StorageBase, legacy_storage_type

LEGACY_TYPES = {f"{kind}Storage": legacy_storage_type(f"{kind}Storage") for kind in KINDS}


def patch() -> None:
    methods = {"__new__": staticmethod(_new), "new": _new_like, "resize_": _resize}
    for name, method in methods.items():
        setattr(UntypedStorage, name, method)
    ForkingPickler.register(UntypedStorage, _for_another_process)


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if not devices.is_npu(kwargs.get("device")):
        return StorageBase.__new__(cls, *args, **kwargs)
    index = devices.index_of(kwargs.pop("device"))
    if args and isinstance(args[0], int):
        usage.require(index, args[0])
    return memory.storage_over(UntypedStorage(*args, **kwargs), index)


def _new_like(self: Any) -> Any:
    return UntypedStorage(device=self.device)


def _resize(self: Any, size: int) -> Any:
    if not devices.is_npu(self.device):
        return StorageBase.resize_(self, size)
    usage.require(self.device.index, size - self.nbytes())
    memory.make_resizable(self)
    memory.follow(self, memory.host_storage(self).resize_(size))
    return self


def _for_another_process(storage: Any) -> Any:
    """As on a card, both processes then use the same memory."""
    if not devices.is_npu(storage.device):
        return reduce_storage(storage)
    host = memory.host_storage(storage).share_memory_()
    memory.follow(storage, host)
    return memory.storage_over, (host, storage.device.index)
