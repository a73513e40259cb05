"""Runs an ordinary operator's CPU kernel on the memory of `npu` tensors."""

import re
from collections.abc import Collection
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax.torch import _callers, _private, _warnings
from npujax.torch._device import (
    deferred,
    devices,
    forecast,
    generators,
    memory,
    pinned,
    pools,
    queues,
    usage,
)
from npujax.torch._private.operators import OpOverload

# Operators, and arguments of others, that may be on another device than the rest.
_CROSSING = {"copy_", "copy", "_foreach_copy_", "_to_copy", "is_same_size"}
_ALLOWED_ON_CPU = {"lengths", "input_lengths", "target_lengths", "scalars"}
# While some stream defers its work: those that still run at once, and those that may read a result.
_NO_WORK = {"resize_", "resize_as_", "is_same_size"}
_READING = {"_local_scalar_dense", "equal", "copy_"}
_BLOCKING_COPY = "a copy between the host and the device, unless it is non_blocking and pinned,"
_CHANNELS_LAST = torch.channels_last, torch.channels_last_3d
_NARROW = torch.float16, torch.bfloat16
_NO_NARROW_KERNEL = re.compile("not implemented for '(Half|BFloat16)'")


class _Roles(NamedTuple):
    """An operator's name, and the names of its arguments."""

    operator: str
    all: list[str]
    written: set[str]
    written_lists: set[str]
    resized: set[str]
    allowed_on_cpu: set[str]


@cache
def _roles(op: OpOverload) -> _Roles:
    name, arguments = _private.operators.name_of(op), _private.operators.schema_of(op).arguments
    written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
    lists = {a.name for a in arguments if isinstance(a.type, torch.ListType)}
    resized = written if name == "resize_" else {a.name for a in arguments if a.is_out}
    index_lists = {a.name for a in arguments if str(a.type) == "List[Optional[Tensor]]"}
    names = [a.name for a in arguments]
    return _Roles(name, names, written, written & lists, resized, _ALLOWED_ON_CPU | index_lists)


def run_on_host(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    if devices.is_in_bad_fork():
        _warnings.fails(devices.BAD_FORK)
    if kwargs.get("memory_format") in _CHANNELS_LAST and _callers.is_asked_by_the_program():
        _warnings.fails("a card has no channels_last: use contiguous_format or preserve_format")
    with _private.operators.inside_a_kernel():
        return _Call(op).run(list(args), kwargs)


def _compute(
    op: OpOverload, written: Collection[int], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """On the host. `written` has the identities of the tensors that it writes."""
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        leaves = _private.operators.tree_leaves((args, kwargs))
        narrow = [t for t in leaves if isinstance(t, Tensor) and t.dtype in _NARROW]
        if not (narrow and _NO_NARROW_KERNEL.search(str(error))):
            raise
    return _compute_widened(op, written, (args, kwargs), narrow)


def _compute_widened(
    op: OpOverload, written: Collection[int], arguments: tuple[Any, Any], narrow: list[Tensor]
) -> Any:
    """A card has 16-bit kernels that the CPU lacks. This rounds a float32 result once."""
    wide = {id(tensor): tensor.float() for tensor in narrow}
    args, kwargs = _private.operators.tree_map_only(Tensor, lambda t: wide.get(id(t), t), arguments)
    result = op(*args, **kwargs)
    narrowed = {}
    for tensor in narrow:
        if id(tensor) in written:
            value = wide[id(tensor)]
            narrowed[id(value)] = tensor.resize_(value.shape).copy_(value)

    def rounded(value: Tensor) -> Tensor:
        if id(value) in narrowed:
            return narrowed[id(value)]
        is_new_float = value.dtype == torch.float32 and id(value) not in written
        return value.to(narrow[0].dtype) if is_new_float else value

    return _private.operators.tree_map_only(Tensor, rounded, result)


class _Call:
    """One call: its arguments go to the host, and its results come back."""

    def __init__(self, op: OpOverload) -> None:
        self.op, self.roles = op, _roles(op)
        self.devices: list[torch.device] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # By the identity of their hosts.
        self.targets: dict[int, tuple[Tensor, Tensor]] = {}  # Written (host, npu), by the former.
        self.from_the_cpu: list[Tensor] = []
        self.is_blocking = True

    def run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        asked = kwargs.get("device")
        args = list(map(self.to_host, self.roles.all, args))
        kwargs = {name: self.to_host(name, value) for name, value in kwargs.items()}
        if asked is None and self.roles.operator not in _CROSSING:
            devices.common(self.devices)
        npus = [device for device in self.devices if device.type == "npu"]
        if not npus:
            return self.op(*args, **kwargs)
        leaves_the_npu = asked is not None and asked.type != "npu"
        index = devices.index_of(npus[0] if asked is None or leaves_the_npu else asked)
        if "generator" in self.roles.all:
            args, kwargs = [], self.by_name(args, kwargs)
            kwargs["generator"] = kwargs.get("generator") or generators.DEFAULTS[index]
        if not queues.is_idle() and self.roles.operator not in _NO_WORK:
            if queues.defers(index):
                return self.defer(self.by_name(args, kwargs), index, leaves_the_npu)
            if leaves_the_npu or self.roles.operator in _READING:
                hosts = [value for value in args if isinstance(value, Tensor)]
                queues.require_written("reading this tensor", hosts)
        if leaves_the_npu:
            return self.op(*args, **kwargs)
        if usage.is_limited():
            by_name = self.by_name(args, kwargs)
            usage.require(index, forecast.new_bytes(self.op, by_name, self.roles.resized))
        try:
            result = _compute(self.op, self.targets, args, kwargs)
        finally:
            self.update_targets()
        if self.roles.operator == "_pack_padded_sequence":  # Its batch sizes stay on the CPU.
            return self.to_device(result[0], index), result[1]
        return self.to_device(result, index)

    def by_name(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.roles.all, args, strict=False)) | kwargs

    def defer(self, arguments: dict[str, Any], index: int, leaves_the_npu: bool) -> Any:
        stream = queues.current(index)
        if self.is_a_copy_across(leaves_the_npu):
            if self.is_blocking or not all(map(pinned.is_pinned, self.from_the_cpu)):
                queues.refuse_waiting(stream, _BLOCKING_COPY)
        elif self.from_the_cpu:  # They count as numbers, and so their values are fixed now.
            copies = {id(tensor): tensor.clone() for tensor in self.from_the_cpu}
            arguments = deferred.with_tensors(arguments, lambda t: copies.get(id(t), t))
        for storage in self.storages.values():
            memory.fix(storage)

        def allocate(nbytes: int) -> torch.UntypedStorage:
            if leaves_the_npu:
                return pinned.pin(pools.zeros(nbytes))
            return self.remember(deferred.new_storage(nbytes, index))

        # The step must not hold this call, whose `npu` tensors would then never leave their pool.
        written = set(self.targets)
        compute = partial(_compute, self.op, written, [])
        try:
            result = deferred.submit(self.op, compute, arguments, written, allocate, stream)
        finally:
            self.update_targets()
        return result if leaves_the_npu else self.to_device(result, index)

    def is_a_copy_across(self, leaves_the_npu: bool) -> bool:
        """Between the host and a device. To copy a CPU tensor with no axes is only to fill."""
        if self.roles.operator == "_to_copy":
            return leaves_the_npu or bool(self.from_the_cpu)
        is_moved = (t.ndim > 0 or id(t) in self.targets for t in self.from_the_cpu)
        return self.roles.operator in _CROSSING and any(is_moved)

    def remember(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Gives its host, a view of which then comes back as a view of `storage`."""
        host = memory.host_storage(storage)
        self.storages[_private.memory.identity_of(host)] = storage
        return host

    def update_targets(self) -> None:
        for host, tensor in self.targets.values():
            if host is not tensor:
                card.forget_checks([host])
                memory.follow(tensor.untyped_storage(), host.untyped_storage())
                if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
                    memory.lay_out(tensor, tensor.untyped_storage(), host)

    def to_host(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            if name in self.roles.written_lists:  # PyTorch leaves their versions to the kernel.
                torch.autograd.graph.increment_version(value)
            return [self.to_host(name, item) for item in value]
        if isinstance(value, torch.device) and value.type == "npu":
            self.devices.append(value)
            return torch.device("cpu")
        if name == "non_blocking":
            self.is_blocking = not value
        if name in ("non_blocking", "pin_memory"):
            return False
        if not isinstance(value, Tensor):
            return value
        host = value
        if value.device.type == "npu":
            storage = value.untyped_storage()
            may_move = self.roles.operator == "resize_" or not memory.is_fixed(storage)
            if name in self.roles.resized and may_move:
                memory.make_resizable(storage)
            host = memory.on_host(value)
            self.remember(storage)
        elif value.is_cpu:
            self.from_the_cpu.append(value)
        if name in self.roles.written:
            self.targets[id(host)] = host, value
        # As on any accelerator, a CPU tensor with no axes counts as a number.
        elif value.is_cpu and (value.ndim == 0 or name in self.roles.allowed_on_cpu):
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
        key = _private.memory.storage_identity(result) if _private.memory.has_storage(result) else 0
        tensor = memory.on_device(result, index, self.storages.get(key))
        self.storages[key] = tensor.untyped_storage()
        return tensor
