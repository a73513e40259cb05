"""PyTorch's ordinary operators on `npu`: each is the CPU's kernel, run on the same memory."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from npujax.torch import _devices, _memory

# Operators, and arguments of others, that may be on another device than the rest.
_CROSSING = {"copy_", "copy", "_foreach_copy_", "_to_copy", "is_same_size"}
_ALLOWED_ON_CPU = {"lengths", "input_lengths", "target_lengths", "scalars"}
_NO_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def operators_with(*keys: str) -> Iterator[OpOverload]:
    """The ATen operators that have a kernel for any of these dispatch keys."""
    names = {n for key in keys for n in torch._C._dispatch_get_registrations_for_dispatch_key(key)}
    for name in sorted(names):
        namespace, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        if namespace == "aten":
            yield getattr(getattr(torch.ops.aten, base), overload or "default")


def register(aten: torch.library.Library, anything: torch.library.Library) -> None:
    special: dict[OpOverload, Callable[..., Any]] = {
        torch.ops.aten.set_.default: lambda self: self.set_(self.new_empty(0)),
        torch.ops.aten.set_.source_Storage_storage_offset: _set_storage,
        # Lets `p.data = p.npu()` move a parameter, which is what keeps shared weights tied.
        torch.ops.aten._has_compatible_shallow_copy_type.default: _both_dense,
        torch.ops.aten.record_stream.default: lambda self, stream: None,
        torch.ops.aten.histc.default: _histc,
    }
    own = {torch.ops.aten.embedding_renorm_.default, *special}
    # Composite kernels are replaced too. Left alone they would take several trips through Python,
    # or ask for a kernel that only a real device has.
    composite = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    has_cpu_kernel = set(operators_with("CPU"))
    for op in set(operators_with("CPU", *composite)) - own:
        only_metadata = op.is_view or torch.Tag.inplace_view in op.tags
        if not only_metadata or op is torch.ops.aten.resize_.default:
            aten.impl(op, partial(run_on_host, op), "PrivateUse1")
        elif op in has_cpu_kernel:
            aten.impl(op, partial(op.redispatch, _memory.CPU_KERNEL), "PrivateUse1")
    for op, kernel in special.items():
        aten.impl(op, kernel, "PrivateUse1")
    anything.fallback(run_on_host, "PrivateUse1")
    for layout in ("Sparse", "SparseCsr", "Quantized", "NestedTensor"):
        anything.fallback(_memory.refuse_layout, f"{layout}PrivateUse1")


def _histc(self: Tensor, *bins_and_range: Any) -> Tensor:
    """Unlike the CPU, a card counts integers too. Frameworks count each expert's tokens so."""
    values = self if self.is_floating_point() else self.double()
    return run_on_host(torch.ops.aten.histc.default, values, *bins_and_range).to(self.dtype)


def _both_dense(self: Tensor, other: Tensor) -> bool:
    return all(t.layout == torch.strided and (t.is_cpu or _is_npu(t)) for t in (self, other))


def _is_npu(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"


def _set_storage(
    self: Tensor, source: torch.UntypedStorage, offset: int, size: Any, stride: Any = ()
) -> Tensor:
    _devices.common([self.device, source.device])
    host = _memory.on_host(self).set_(_memory.host_storage(source), offset, size, stride)
    _memory.follow(source, host.untyped_storage())
    return _memory.lay_out(self, source, host)


@cache
def _arguments(op: OpOverload) -> tuple[list[str], set[str], set[str], set[str]]:
    """The names of all its arguments, and of those written, resized and allowed on the CPU."""
    arguments = op._schema.arguments
    written = {a.name for a in arguments if a.is_write}
    resized = written if op._opname == "resize_" else {a.name for a in arguments if a.is_out}
    index_lists = {a.name for a in arguments if str(a.type) == "List[Optional[Tensor]]"}
    return [a.name for a in arguments], written, resized, _ALLOWED_ON_CPU | index_lists


def run_on_host(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_NO_CPU_AUTOCAST):
        return _Call(op).run(args, kwargs)


class _Call:
    """One call: its arguments go to the host, and its results come back."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.names, self.written, self.resized, self.allowed_on_cpu = _arguments(op)
        self.devices: list[torch.device] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # By the identity of their hosts.
        self.targets: dict[int, tuple[Tensor, Tensor]] = {}  # Written (host, npu), by the former.

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        asked = kwargs.get("device")
        args = tuple(map(self.to_host, self.names, args))
        kwargs = {name: self.to_host(name, value) for name, value in kwargs.items()}
        if asked is None and self.op._opname not in _CROSSING:
            _devices.common(self.devices)
        device = asked or next((d for d in self.devices if d.type == "npu"), None)
        if device is None or device.type != "npu":
            return self.op(*args, **kwargs)
        index = _devices.index_of(device)
        draws = torch.Tag.nondeterministic_seeded in self.op.tags
        try:
            with _devices.drawing_from(index) if draws else nullcontext():
                result = self.op(*args, **kwargs)
        finally:
            for host, tensor in self.targets.values():
                if host is not tensor:
                    _memory.follow(tensor.untyped_storage(), host.untyped_storage())
                    if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
                        _memory.lay_out(tensor, tensor.untyped_storage(), host)
        if self.op._opname == "_pack_padded_sequence":  # Its batch sizes stay on the CPU.
            return self.to_device(result[0], index), result[1]
        return self.to_device(result, index)

    def to_host(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.to_host(name, item) for item in value]
        if isinstance(value, torch.device) and value.type == "npu":
            self.devices.append(value)
            return torch.device("cpu")
        if name in ("non_blocking", "pin_memory"):
            return False
        if not isinstance(value, Tensor):
            return value
        host = value
        if _is_npu(value):
            storage = value.untyped_storage()
            if name in self.resized:
                _memory.make_resizable(storage)
            host = _memory.on_host(value)
            self.storages[_memory.host_storage(storage)._cdata] = storage
        if name in self.written:
            self.targets[id(host)] = host, value
        # As on any accelerator, a CPU tensor with no axes counts as a number.
        elif value.is_cpu and (value.ndim == 0 or name in self.allowed_on_cpu):
            return host
        self.devices.append(value.device)
        return host

    def to_device(self, result: Any, index: int) -> Any:
        if isinstance(result, list | tuple):
            items = [self.to_device(item, index) for item in result]
            return items if isinstance(result, list) else tuple(items)
        if not isinstance(result, Tensor):
            return result
        if id(result) in self.targets:
            return self.targets[id(result)][1]
        # Some operators return views that their schemas do not declare.
        key = result.untyped_storage()._cdata if torch._C._has_storage(result) else 0
        tensor = _memory.on_device(result, index, self.storages.get(key))
        self.storages[key] = tensor.untyped_storage()
        return tensor
