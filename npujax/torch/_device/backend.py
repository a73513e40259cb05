"""Registers the `npu` device and its kernels with PyTorch."""

import warnings
from types import ModuleType
from typing import Any

import torch

from npujax.torch import _private, _signals
from npujax.torch._device import (
    aten,
    attention,
    autocast,
    backward,
    devices,
    generators,
    guard,
    peers,
    pinned,
    rnn,
    storages,
    tensors,
)

# A library's kernels last as long as it does.
_ATEN, _ANYTHING = _private.dynamo.Library("aten", "IMPL"), _private.dynamo.Library("_", "IMPL")
_IN_ACCELERATOR = (
    *("device_count", "empty_cache", "synchronize", "current_stream", "set_stream"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_stats", "reset_accumulated_memory_stats", "reset_peak_memory_stats"),
)
# Dynamo fails if one of these is also its namesake in `torch.cuda`, where programs put `npu`'s.
_KNOWN_TO_DYNAMO = "current_stream", "synchronize"


def register(npu: ModuleType) -> None:
    """`npu` becomes `torch.npu`."""
    _private.device.register_device(npu, guard.DeviceGuard())
    _private.device.end_threads_before_forks()
    _signals.defer()
    aten.register(_ATEN, _ANYTHING)
    attention.register(_ATEN)
    rnn.register(_ATEN)
    autocast.register(_ATEN, _ANYTHING)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of kernels that are replaced.
        pinned.register(_ATEN)
    peers.register()
    storages.patch()
    tensors.patch()
    torch.Generator = generators.Generator  # type: ignore[misc]
    _private.autograd.wrap_engine(backward.Engine)
    _private.dynamo.bypass_inductor(_uses_npu)
    _patch_accelerator(npu)
    _patch_event(npu)
    # The transformer layers' inference shortcut uses nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)


def _uses_npu(graph: torch.fx.GraphModule) -> bool:
    values = _private.operators.tree_leaves(
        [node.meta.get("example_value") for node in graph.graph.nodes]
    )
    return any(isinstance(value, torch.Tensor) and devices.is_npu(value.device) for value in values)


def _patch_accelerator(npu: ModuleType) -> None:
    """Its C++ would ask the device's allocator and guard, which know nothing of these."""
    own = {name: getattr(npu, name) for name in _IN_ACCELERATOR}
    own |= {name: _private.dynamo.skipped_twin(own[name]) for name in _KNOWN_TO_DYNAMO}
    own |= {"get_memory_info": npu.mem_get_info, "device_index": npu.device}
    own |= {"current_device_index": npu.current_device, "set_device_index": npu.set_device}
    own |= {"current_device_idx": npu.current_device, "set_device_idx": npu.set_device}
    accelerator: Any = torch.accelerator
    for module in (accelerator, accelerator.memory):
        vars(module).update({name: f for name, f in own.items() if hasattr(module, name)})


def _patch_event(npu: ModuleType) -> None:
    """`torch.Event`'s C++ would ask the device's guard to record it."""
    original = torch.Event

    class AnyEvent(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original | npu.Event | npu.ExternalEvent)

        def __call__(cls, device: Any = None, **options: Any) -> Any:
            if device is None or devices.is_npu(device):
                return npu.Event(**options)
            return original(device, **options)

    torch.Event = AnyEvent("Event", (original,), {"__module__": "torch"})  # type: ignore
