"""`npu` tensors: plain tensors over host memory, under another device label.

Each `npu` storage points at the bytes of a CPU storage, which it keeps alive in its `memory`
attribute. So either side can be viewed from the other without a copy.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.torch import _devices

allocated = [0] * _devices.COUNT
peak = [0] * _devices.COUNT

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CUSTOM_DEVICE = 12


class _Memory:
    """Holds a CPU storage, and counts its bytes against a device for as long as it does."""

    def __init__(self, host: UntypedStorage, index: int) -> None:
        self.host, self.index, self.nbytes, self.counts = host, index, host.nbytes(), allocated
        allocated[index] += self.nbytes
        peak[index] = max(peak[index], allocated[index])

    def __del__(self) -> None:
        self.counts[self.index] -= self.nbytes  # At exit the module's names may be gone.


def storage_over(host: UntypedStorage, index: int) -> UntypedStorage:
    device = torch.device("npu", index)
    storage: Any = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), device, host.nbytes()
    )
    storage.memory = _Memory(host, index)
    return storage


def host_storage(storage: Any) -> UntypedStorage:
    if not hasattr(storage, "memory"):  # C++ made it over another's bytes, as `pickle` does.
        host: Any = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), torch.device("cpu"), storage.nbytes()
        )
        storage.memory = _Memory(host, storage.device.index)
    return storage.memory.host


def follow(storage: Any, host: UntypedStorage) -> None:
    """Points `storage` at `host` again, after a resize may have moved its bytes."""
    if (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        moved: Any = storage_over(host, storage.device.index)
        # A swap needs equal sizes, or one side empty.
        storage._swap_data_ptr_(storage_over(UntypedStorage(device="cpu"), storage.device.index))
        storage._swap_data_ptr_(moved)
        storage.memory = moved.memory


def make_resizable(storage: UntypedStorage) -> None:
    """Memory that came from JAX cannot grow, so it is replaced by a copy."""
    if not host_storage(storage).resizable():
        follow(storage, host_storage(storage).clone())


def lay_out(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    """Makes `tensor` view `storage` as `like` views its own."""
    layout = storage, like.storage_offset(), like.shape, like.stride()
    if tensor.is_cpu:
        tensor.set_(*layout)
    else:  # The CPU's kernel only writes metadata, so it serves `npu` too.
        _set.redispatch(CPU_KERNEL, tensor, *layout)
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the memory of an `npu` one."""
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return lay_out(blank, host_storage(tensor.untyped_storage()), tensor)


def on_device(host: Tensor, index: int, storage: UntypedStorage | None = None) -> Tensor:
    """An `npu` tensor over the memory of a CPU one. `storage` is that memory's, if it has one."""
    if host.layout != torch.strided or host.is_quantized or host.is_nested:
        refuse_layout()
    if host._is_zerotensor():  # It has no memory.
        host = host.clone()
    # DLPack is Python's one way to make a tensor on a device that has no allocator. In a capsule
    # the device's type and index follow the data pointer.
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=host.dtype, device="cpu"))
    address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = [_DLPACK_CUSTOM_DEVICE, index]
    if storage is None:
        storage = storage_over(host.untyped_storage(), index)
    return lay_out(torch._C._from_dlpack(capsule), storage, host)


def refuse_layout(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "the npu stand-in has no sparse, quantized or nested tensors (for sparse gradients, use"
        " sparse=False)"
    )
