"""The `hccl` back end: PyTorch's gloo, run on the host's view of each tensor."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npujax.torch import _private
from npujax.torch._device import memory

_COLLECTIVES = _private.Library("c10d", "IMPL")
_POINT_TO_POINT = "send", "recv_", "recv_any_source_"


def register() -> None:
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    dist.is_hccl_available = dist.is_gloo_available  # type: ignore[attr-defined]
    for op in _private.operators_with("PrivateUse1", namespace="c10d"):
        _COLLECTIVES.impl(op, partial(_run_on_host, op), "PrivateUse1")


def _run_on_host(op: _private.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    names = [argument.name for argument in _private.schema_of(op).arguments]
    with _private.inside_a_kernel():
        arguments = dict(zip(names, args, strict=False)) | kwargs
        on_host = _private.tree_map_only(Tensor, _on_host, arguments)
        backend = _private.backend_of(arguments["process_group"], torch.device("npu"))
        on_host["process_group"] = _private.boxed_group_for_the_cpu(dist.HashStore(), backend)
        result = op(**on_host)
    if _private.name_of(op) in _POINT_TO_POINT:
        return result
    # The work's future would hold the host's tensors, so it is awaited and replaced.
    work = result[1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    written = args[0]
    finished = _private.finished_work(_private.tree_leaves(written))
    return (written, finished) if isinstance(result, tuple) else finished


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.device.type != "npu":
        raise RuntimeError(f"hccl needs every tensor on npu, but got one on {tensor.device}")
    return memory.on_host(tensor)
