"""Importing this makes `cuda` mean `npu`, and `nccl` mean `hccl`, for the rest of the process."""

import re
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from npujax.torch import _missing, _private
from npujax.torch._device import devices, generators, tensors

from .. import npu, profiler

_DEVICE_KEYWORDS = {"device", "device_type", "device_id", "device_ids", "device_name"}
_DEVICE_KEYWORDS |= {"output_device", "backend"}
# Factories that a default device does not reach.
_MORE_FACTORIES = (
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like normal frombuffer"
    " from_file"
)
_TENSOR_METHODS = "to new new_empty new_empty_strided new_full new_ones new_tensor new_zeros npu"
_TAKING_A_DEVICE = (
    "set_default_device get_device_module is_autocast_enabled set_autocast_enabled"
    " get_autocast_dtype set_autocast_dtype"
)
# Upstream redirects these too. Left alone, they would say that PyTorch was built without CUDA.
_LACKING_IN_CUDA = "make_graphed_callables memory_snapshot use_mem_pool utilization"
_NONE, _FIRST, _SECOND = slice(0), slice(0, 1), slice(1, 2)


def _translated(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    if isinstance(value, str):  # A back end may be a list, such as "cpu:gloo,cuda:nccl".
        return re.sub(r"\bnccl\b", "hccl", re.sub(r"\bcuda\b", "npu", value))
    if isinstance(value, dict):
        return {_translated(key): _translated(item) for key, item in value.items()}
    return [_translated(item) for item in value] if isinstance(value, list) else value


def _with_index(device: Any) -> Any:
    """`torch.compile` would take a replaced factory's bare "npu" for device 0."""
    device = _translated(device)
    return torch.device("npu", devices.current()) if str(device) == "npu" else device


def _translating(
    f: Callable[..., Any], positions: slice, translate: Any = _translated
) -> Callable[..., Any]:
    """`positions` are those at which a device may stand: elsewhere a string may be a path."""

    @wraps(f)
    def translating(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        arguments[positions] = [translate(value) for value in args[positions]]
        for name in _DEVICE_KEYWORDS.intersection(kwargs):
            kwargs[name] = translate(kwargs[name])
        return f(*arguments, **kwargs)

    _private.transfer.script_as(translating, f)
    return translating


def _patch(owner: Any, names: str, positions: slice = _NONE, translate: Any = _translated) -> None:
    for name in names.split():
        if hasattr(owner, name):
            setattr(owner, name, _translating(getattr(owner, name), positions, translate))


def _patch_factories_and_moves() -> None:
    devices.TYPE_NAMES.append("cuda")
    factories = " ".join(_private.transfer.factory_names())
    _patch(torch, f"{factories} {_MORE_FACTORIES}", translate=_with_index)
    _patch(torch.fft, "fftfreq rfftfreq", translate=_with_index)
    _patch(torch, _TAKING_A_DEVICE, _FIRST)
    _patch(_private.transfer.DeviceContext, "__init__", _SECOND)
    _patch(type(generators.Generator), "__call__", _SECOND)
    _patch(type(torch.Event), "__call__", _SECOND)
    for name in _TENSOR_METHODS.split():
        positions = _SECOND if name in ("to", "npu") else _NONE
        tensors.replace_method(name, _translating(getattr(Tensor, name), positions))
    tensors.replace_method("cuda", vars(Tensor)["npu"])
    _patch(nn.Module, "to to_empty npu", _SECOND)
    nn.Module.cuda = nn.Module.npu  # type: ignore[attr-defined, method-assign]
    Tensor.is_cuda = Tensor.is_npu  # type: ignore[attr-defined]
    for name, legacy in tensors.LEGACY_TYPES.items():
        tensors.BY_FULL_NAME[f"torch.cuda.{name}"] = legacy


def _patch_storages() -> None:
    _patch(torch.UntypedStorage, "__new__ to")
    _patch(torch.TypedStorage, "to")
    storage_types: tuple[Any, ...] = torch.UntypedStorage, torch.TypedStorage
    for storage_type in storage_types:
        storage_type.cuda = _storage_to_npu
        storage_type.is_cuda = property(lambda storage: storage.device.type == "npu")


def _storage_to_npu(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return storage.to(device=torch.device("npu", devices.index_of(_translated(device))))


def _patch_loading() -> None:
    load = torch.load

    @wraps(load)
    def load_on_npu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        location = f"npu:{map_location}" if isinstance(map_location, int) else map_location
        return load(f, _translated(location), *args, **kwargs)

    torch.load = load_on_npu
    # For a checkpoint from a GPU. PyTorch asks in the order of these numbers, and CUDA's is 20.
    torch.serialization.register_package(15, lambda storage: None, _restore_from_cuda)


def _restore_from_cuda(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    return storage.to(device=torch.device(_translated(location)))


def _patch_torch_cuda() -> None:
    for module, own in (
        (torch.cuda, npu),
        (torch.cuda.random, npu.random),
        (torch.cuda.memory, npu.memory),
    ):
        for name, value in vars(own).items():
            is_shared = not name.startswith("_") and hasattr(module, name)
            if is_shared and callable(value) and _is_the_stand_ins(value):
                is_class = isinstance(value, type)
                setattr(module, name, value if is_class else _translating(value, slice(None)))
    for name in _LACKING_IN_CUDA.split():
        setattr(torch.cuda, name, _missing.function(f"torch.npu.{name}"))
    torch.cuda.CUDAGraph = npu.NPUGraph  # type: ignore[assignment, misc]
    _private.transfer.replace_available_device_type(lambda: "npu" if npu.is_available() else None)
    _patch(npu.device, "__init__", _SECOND)
    _patch(npu.Stream, "__new__", _SECOND)
    torch.cuda.default_generators = npu.default_generators
    for name in ("autocast", "GradScaler", "custom_fwd", "custom_bwd"):
        for module_name in ("", ".autocast_mode", ".grad_scaler"):
            module = sys.modules[f"torch.cuda.amp{module_name}"]
            if hasattr(module, name):
                setattr(module, name, getattr(npu.amp, name))


def _is_the_stand_ins(value: Any) -> bool:
    return value.__module__.startswith(("torch_npu.", "torch.npu"))


def _patch_mixed_precision() -> None:
    _patch(torch.autocast, "__init__", _SECOND)
    _patch(torch.amp, "custom_fwd custom_bwd")
    construct = _translating(torch.amp.GradScaler.__init__, _SECOND)

    def with_npu_by_default(self: Any, device: str = "npu", *args: Any, **kwargs: Any) -> None:
        construct(self, device, *args, **kwargs)

    torch.amp.GradScaler.__init__ = with_npu_by_default  # type: ignore[method-assign]
    is_enabled = torch.is_autocast_enabled
    torch.is_autocast_enabled = lambda device_type="npu": is_enabled(device_type)
    torch.get_autocast_gpu_dtype = npu.get_autocast_dtype
    torch.set_autocast_gpu_dtype = npu.set_autocast_dtype


def _patch_distributed() -> None:
    from torch.distributed import fsdp, pipelining

    from npujax.torch._hccl.groups import ProcessGroupHCCL

    dist.ProcessGroupNCCL = ProcessGroupHCCL  # type: ignore[assignment, misc]
    _patch(dist.ProcessGroup, "_get_backend", _SECOND)
    _patch(fsdp.FullyShardedDataParallel, "__init__")
    _patch(pipelining.PipelineStage, "__init__", slice(4, 5))
    for stages in (pipelining, pipelining.stage):
        _patch(stages, "build_stage", slice(3, 4))
    for module in (dist, dist.distributed_c10d):
        _patch(module, "init_process_group", _FIRST)
        _patch(module, "new_group", slice(2, 3))
    dist.is_nccl_available = dist.is_hccl_available  # type: ignore[attr-defined]
    for module in (dist, dist.device_mesh):
        _patch(module, "init_device_mesh", _FIRST)
    _patch(dist.device_mesh.DeviceMesh, "__init__", _SECOND)
    _patch(nn.parallel.DistributedDataParallel, "__init__", slice(2, 4))


_patch_factories_and_moves()
_patch_storages()
_patch_loading()
_patch_torch_cuda()
_patch_mixed_precision()
_patch(nn.DataParallel, "__init__", slice(2, 4))
if dist.is_available():
    _patch_distributed()
for _name in ("profile", "schedule", "tensorboard_trace_handler"):
    setattr(torch.profiler, _name, getattr(profiler, _name))
