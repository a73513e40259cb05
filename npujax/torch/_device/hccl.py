"""The `hccl` back end: PyTorch's gloo, run on the host's view of each tensor."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npujax.torch import _private, _warnings
from npujax.torch._device import memory

_COLLECTIVES = _private.Library("c10d", "IMPL")
_POINT_TO_POINT = "send", "recv_", "recv_any_source_"
# A card takes a transposed tensor in these arguments alone.
_MAY_BE_TRANSPOSED = {
    ("allgather_", "output_tensors"),
    ("allreduce_coalesced_", "tensors"),
    ("gather_", "output_tensors"),
    ("reduce_scatter_", "input_tensors"),
    ("scatter_", "input_tensors"),
    ("_reduce_scatter_base_", "output_tensor"),
}


def register() -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    dist.is_hccl_available = dist.is_gloo_available  # type: ignore[attr-defined]
    for op in _private.operators_with("PrivateUse1", namespace="c10d"):
        _COLLECTIVES.impl(op, partial(_run_on_host, op), "PrivateUse1")


def _run_on_host(op: _private.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in _private.schema_of(op).arguments]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    written = args[0]
    with _private.inside_a_kernel():
        for name, value in arguments.items():
            for tensor in _tensors_in(value):
                _check_layout(tensor, (_private.name_of(op), name) in _MAY_BE_TRANSPOSED)
        on_host = _private.tree_map_only(Tensor, _on_host, arguments)
        backend = _private.backend_of(arguments["process_group"], torch.device("npu"))
        on_host["process_group"] = _private.boxed_group_for_the_cpu(dist.HashStore(), backend)
        if _private.name_of(op) in _POINT_TO_POINT:
            return op(**on_host)

        # Gloo reads memory in its order, which need not be a tensor's.
        in_order = _private.tree_map_only(Tensor, Tensor.contiguous, on_host)
        result = op(**in_order)
        # The work's future would hold the host's tensors, so it is awaited and replaced.
        work = result[1] if isinstance(result, tuple) else result
        dist.Work.unbox(work).wait()
        targets, values = _tensors_in(on_host[names[0]]), _tensors_in(in_order[names[0]])
        for target, value in zip(targets, values, strict=True):
            if value is not target:
                target.copy_(value)
    finished = _private.finished_work(_private.tree_leaves(written))
    return (written, finished) if isinstance(result, tuple) else finished


def _tensors_in(argument: Any) -> list[Tensor]:
    return [leaf for leaf in _private.tree_leaves(argument) if isinstance(leaf, Tensor)]


def _check_layout(tensor: Tensor, may_be_transposed: bool) -> None:
    if tensor.is_contiguous():
        return
    got = f"got shape {tuple(tensor.shape)} with strides {tensor.stride()}; use .contiguous()"
    outermost_first = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    has_gaps_or_overlaps = not tensor.permute(outermost_first).is_contiguous()
    if has_gaps_or_overlaps:
        raise RuntimeError(f"Tensors must be contiguous, but {got}")
    is_channels_last = tensor.ndim in (4, 5) and tensor.movedim(1, -1).is_contiguous()
    if not (may_be_transposed or is_channels_last):
        _warnings.warn(f"Tensors must be contiguous in this collective on a card, but {got}")


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.device.type != "npu":
        raise RuntimeError(f"hccl needs every tensor on npu, but got one on {tensor.device}")
    return memory.on_host(tensor)
