"""Memory. The device has no allocator, so its tensors and storages are put together by hand."""

import ctypes
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C

StorageBase: Any = _C.StorageBase
storage_at = _C._construct_storage_from_data_pointer
has_storage = _C._has_storage
storage_use_count = _C._storage_Use_Count
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_CUSTOM_DEVICE = 12


def relabel(blank: Tensor, index: int) -> Tensor:
    """An empty CPU tensor as an `npu` one. DLPack alone makes a tensor without an allocator."""
    capsule = _C._to_dlpack(blank)
    # In a capsule the device's type and index follow the data pointer.
    address = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = [_DLPACK_CUSTOM_DEVICE, index]
    return _C._from_dlpack(capsule)


def legacy_storage_type(name: str) -> type:
    """Such as `torch.npu.FloatStorage`. PyTorch reads its device from its module's name."""
    dtype = getattr(torch, name)._dtype
    members = {"__module__": "torch.npu", "dtype": dtype, "_dtype": dtype}
    return type(name, (torch.storage._LegacyStorage,), members)


def identity_of(storage: UntypedStorage) -> int:
    return storage._cdata


def storage_identity(tensor: Tensor) -> int:
    return identity_of(tensor.untyped_storage())


def point_at(storage: Any, host: UntypedStorage) -> None:
    """Makes a storage that does not own its bytes, and so all its tensors, view those of `host`."""
    if hasattr(storage, "_swap_data_ptr_"):
        # A swap needs equal sizes, or one side empty.
        storage._swap_data_ptr_(storage_at(0, storage.device, 0))
        storage._swap_data_ptr_(storage_at(host.data_ptr(), storage.device, host.nbytes()))
        return
    # PyTorch 2.10 has no swap. A probe shows where its `StorageImpl` keeps the two numbers.
    address, size = 0x5EED_0000, 0x0C0F_FEE0
    probe = storage_at(address, storage.device, size)
    known, words = ((ctypes.c_int64 * 8).from_address(s._cdata) for s in (probe, storage))
    words[list(known).index(address)] = host.data_ptr()
    words[list(known).index(size)] = host.nbytes()


def copy_lazy_flags(tensor: Tensor, like: Tensor) -> None:
    """`conj()` and `neg()` make a view that is marked, and not computed."""
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Such a tensor has no memory."""
    return tensor._is_zerotensor()
