"""`npu` tensors: plain tensors over host memory, under another device label.

Each `npu` storage points at the bytes of a CPU storage, which it keeps alive in its `memory`
attribute. So either side can be viewed from the other without a copy.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.torch import _private
from npujax.torch._device import usage

_set = torch.ops.aten.set_.source_Storage_storage_offset


class _Memory:
    """Holds a CPU storage. Its bytes count against a device for as long as this lives."""

    def __init__(self, host: UntypedStorage) -> None:
        self.host = host
        self.wait: Callable[[], None] | None = None  # For a collective that is using the bytes.
        self.is_fixed = False  # Whether a graph or a weak reference may point at them.


def storage_over(host: UntypedStorage, index: int) -> UntypedStorage:
    usage.require(index, host.nbytes())
    storage = borrowing(host, index)
    usage.add(storage.memory, index, host.nbytes())
    return storage


def borrowing(host: UntypedStorage, index: int) -> Any:
    """A storage over bytes that another owner has counted."""
    storage = _private.memory.storage_at(host.data_ptr(), torch.device("npu", index), host.nbytes())
    storage.memory = _Memory(host)
    return storage


def host_storage(storage: Any) -> UntypedStorage:
    if not hasattr(storage, "memory"):  # C++ made it over another's bytes, as `pickle` does.
        host = _private.memory.storage_at(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        storage.memory = _Memory(host)  # The other storage has counted them.
    held = storage.memory
    if wait := held.wait:
        try:
            wait()
        finally:
            held.wait = None
    return held.host


def reserve(tensor: Any, wait: Callable[[], None]) -> None:
    """The next use of its storage, which must have been on the host, first calls `wait`."""
    tensor.untyped_storage().memory.wait = wait


def follow(storage: Any, host: UntypedStorage) -> None:
    """Points `storage` at `host` again, after a resize may have moved its bytes."""
    if (storage.data_ptr(), storage.nbytes()) == (host.data_ptr(), host.nbytes()):
        return
    try:
        usage.require(storage.device.index, host.nbytes() - storage.nbytes())
    finally:  # The bytes have moved whether or not they fit.
        _private.memory.point_at(storage, host)
        storage.memory = _Memory(host)  # This frees the bytes that it held before.
        usage.add(storage.memory, storage.device.index, host.nbytes())


def make_resizable(storage: UntypedStorage) -> None:
    """Memory that came from JAX cannot grow, so it is replaced by a copy."""
    if not host_storage(storage).resizable():
        follow(storage, host_storage(storage).clone())


def fix(storage: Any) -> None:
    """From now on only `resize_` may move its bytes. It must have been on the host."""
    storage.memory.is_fixed = True


def is_fixed(storage: Any) -> bool:
    return hasattr(storage, "memory") and storage.memory.is_fixed


def lay_out(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> Tensor:
    """Makes `tensor` view `storage` as `like` views its own."""
    layout = storage, like.storage_offset(), like.shape, like.stride()
    if tensor.is_cpu:
        tensor.set_(*layout)
    else:  # The CPU's kernel only writes metadata, so it serves `npu` too.
        _private.operators.call_cpu_kernel(_set, tensor, *layout)
    _private.memory.copy_lazy_flags(tensor, like)
    return tensor


def empty(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Not by `torch.empty`, which DeepSpeed replaces with one that changes the dtype."""
    return torch.ops.aten.empty([0], dtype=dtype, device=device)


@cache
def _blank(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return empty(dtype, "cpu")


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the memory of an `npu` one."""
    # `data` is a new tensor each time, for a fraction of what a factory costs.
    return lay_out(_blank(tensor.dtype).data, host_storage(tensor.untyped_storage()), tensor)


def fixed_on_host(tensor: Tensor) -> Tensor:
    """The same, for a step that runs later."""
    host = on_host(tensor)
    fix(tensor.untyped_storage())
    return host


def weak_reference(tensor: Tensor) -> Tensor:
    """A tensor over the same memory, which does not keep a graph's pool from reusing that."""
    if tensor.device.type != "npu":
        return tensor.detach()
    with _private.operators.inside_a_kernel():
        host = fixed_on_host(tensor)
        storage = borrowing(host.untyped_storage(), tensor.device.index)
        fix(storage)
        if hasattr(tensor.untyped_storage(), "npu_format"):
            storage.npu_format = tensor.untyped_storage().npu_format  # type: ignore[attr-defined]
        return on_device(host, tensor.device.index, storage)


def on_device(host: Tensor, index: int, storage: UntypedStorage | None = None) -> Tensor:
    """An `npu` tensor over the memory of a CPU one. `storage` is that memory's, if it has one."""
    if host.layout != torch.strided or host.is_quantized or host.is_nested:
        refuse_layout()
    if _private.memory.is_lazy_zero(host):
        host = host.clone()
    if storage is None:
        storage = storage_over(host.untyped_storage(), index)
    return lay_out(_private.memory.relabel(_blank(host.dtype), index), storage, host)


def refuse_layout(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "the npu stand-in has no sparse, quantized or nested tensors (for sparse gradients, use"
        " sparse=False)"
    )
