"""Runs an ordinary operator's CPU kernel on the memory of `npu` tensors."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax.torch import _callers, _private, _warnings
from npujax.torch._device import devices, forecast, generators, memory, usage
from npujax.torch._private.operators import OpOverload

# Operators, and arguments of others, that may be on another device than the rest.
_CROSSING = {"copy_", "copy", "_foreach_copy_", "_to_copy", "is_same_size"}
_ALLOWED_ON_CPU = {"lengths", "input_lengths", "target_lengths", "scalars"}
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


class _Call:
    """One call: its arguments go to the host, and its results come back."""

    def __init__(self, op: OpOverload) -> None:
        self.op, self.roles = op, _roles(op)
        self.devices: list[torch.device] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # By the identity of their hosts.
        self.targets: dict[int, tuple[Tensor, Tensor]] = {}  # Written (host, npu), by the former.

    def run(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        asked = kwargs.get("device")
        args = list(map(self.to_host, self.roles.all, args))
        kwargs = {name: self.to_host(name, value) for name, value in kwargs.items()}
        if asked is None and self.roles.operator not in _CROSSING:
            devices.common(self.devices)
        device = asked or next((d for d in self.devices if d.type == "npu"), None)
        if device is None or device.type != "npu":
            return self.op(*args, **kwargs)
        index = devices.index_of(device)
        if usage.is_limited():
            by_name = dict(zip(self.roles.all, args, strict=False)) | kwargs
            usage.require(index, forecast.new_bytes(self.op, by_name, self.roles.resized))
        if "generator" in self.roles.all:
            kwargs |= zip(self.roles.all, args, strict=False)
            args, kwargs["generator"] = [], kwargs.get("generator") or generators.DEFAULTS[index]
        try:
            result = self.compute(args, kwargs)
        finally:
            self.update_targets()
        if self.roles.operator == "_pack_padded_sequence":  # Its batch sizes stay on the CPU.
            return self.to_device(result[0], index), result[1]
        return self.to_device(result, index)

    def compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self.op(*args, **kwargs)
        except RuntimeError as error:
            leaves = _private.operators.tree_leaves((args, kwargs))
            narrow = [t for t in leaves if isinstance(t, Tensor) and t.dtype in _NARROW]
            if not (narrow and _NO_NARROW_KERNEL.search(str(error))):
                raise
        return self.compute_widened(args, kwargs, narrow)

    def compute_widened(self, args: list[Any], kwargs: dict[str, Any], narrow: list[Tensor]) -> Any:
        """A card has 16-bit kernels that the CPU lacks. This rounds a float32 result once."""
        wide = {id(tensor): tensor.float() for tensor in narrow}
        args, kwargs = _private.operators.tree_map_only(
            Tensor, lambda t: wide.get(id(t), t), (args, kwargs)
        )
        result = self.op(*args, **kwargs)
        written = {}
        for tensor in narrow:
            if id(tensor) in self.targets:
                value = wide[id(tensor)]
                written[id(value)] = tensor.resize_(value.shape).copy_(value)

        def rounded(value: Tensor) -> Tensor:
            if id(value) in written:
                return written[id(value)]
            is_new_float = value.dtype == torch.float32 and id(value) not in self.targets
            return value.to(narrow[0].dtype) if is_new_float else value

        return _private.operators.tree_map_only(Tensor, rounded, result)

    def update_targets(self) -> None:
        for host, tensor in self.targets.values():
            if host is not tensor:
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
        if name in ("non_blocking", "pin_memory"):
            return False
        if not isinstance(value, Tensor):
            return value
        host = value
        if value.device.type == "npu":
            storage = value.untyped_storage()
            if name in self.roles.resized:
                memory.make_resizable(storage)
            host = memory.on_host(value)
            self.storages[_private.memory.identity_of(memory.host_storage(storage))] = storage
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
        key = (
            _private.memory.identity_of(result.untyped_storage())
            if _private.memory.has_storage(result)
            else 0
        )
        tensor = memory.on_device(result, index, self.storages.get(key))
        self.storages[key] = tensor.untyped_storage()
        return tensor
