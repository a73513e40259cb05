"""Attention in graphs, where a program must be able to change the lengths after the capture."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npujax.torch import _private
from npujax.torch._bridge.call import OPERATORS
from npujax.torch._device import devices, graphs, queues

# The operators for which `auto_dispatch_capture` makes a task, each with its workspace's function.
WORKSPACES = {
    "npu_fused_infer_attention_score": "_npu_fused_infer_attention_score_get_max_workspace",
    "npu_fused_infer_attention_score_v2": "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_paged_attention": "_npu_paged_attention_get_workspace",
}
_WORKSPACE_BYTES = 512  # Programs only pass it on, and nothing here uses it.


def workspace(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Tensor:
    query = _private.operators.arguments_by_name(schema, args, kwargs)["query"]
    devices.require_one_npu(schema.name, [query])
    return query.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)


def run(
    kernel: Callable[..., Any], schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls the operator's `kernel`, in a task of its own if the capture asks for that."""
    stream = queues.current(args[0].device.index)
    capture = graphs.capture_of(stream)
    if not (capture and capture.is_automatic and capture.group_start is None):
        return kernel(schema, *args, **kwargs)
    if not _private.collectives.has_values(args[0]):
        return kernel(schema, *args, **kwargs)
    given = _private.operators.given_by_name(schema, args, kwargs)
    task = graphs.Task(_Repeatable(schema), given, stream)
    capture.tasks.append(task)
    return task.results


class _Repeatable:
    """The operator, with the results of each call left where those of the first are."""

    def __init__(self, schema: torch.FunctionSchema) -> None:
        namespace = getattr(torch.ops, OPERATORS[schema.name].schema.namespace)
        self._op = getattr(getattr(namespace, schema.name), schema.overload_name or "default")
        self._has_out = any(argument.name == "out" for argument in schema.arguments)
        self._kept: tuple[Tensor, ...] = ()

    def __call__(self, **arguments: Any) -> Any:
        results = self._op(**arguments)
        if self._has_out:
            return results
        self._kept = self._kept or tuple(map(torch.empty_like, results))
        for kept, result in zip(self._kept, results, strict=True):
            kept.copy_(result)
        return self._kept
