"""`torch.ops.npu.*`, and the operators of PyTorch's own that npujax computes."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax._ascend.common.description import Operator, ask
from npujax._ascend.common.out import written_names
from npujax.torch import _private, _warnings
from npujax.torch._bridge import (
    composed,
    compute,
    dispatch,
    fused_collectives,
    missing,
    one_liners,
    tasks,
)
from npujax.torch._bridge.call import OPERATORS, Call, split
from npujax.torch._bridge.schemas import out_overload, schemas, workspace_schema
from npujax.torch._device import devices, memory, queues

_LIBRARIES = {namespace: _private.dynamo.Library(namespace, "DEF") for namespace in ("npu", "atb")}
_ATEN = _private.dynamo.Library("aten", "IMPL")
_COMPOSED = [*one_liners.OPERATORS, *fused_collectives.OPERATORS]
# The operators of `torch_npu`, each with the namespace of `torch.ops` that has it too.
NAMESPACES = {
    name: op.schema.namespace for name, op in OPERATORS.items() if not op.schema.is_pytorchs
}
NAMESPACES |= {operator.name: "npu" for operator in _COMPOSED}
NAMESPACES |= {name: NAMESPACES[operator] for operator, name in tasks.WORKSPACES.items()}
NAMES = sorted(NAMESPACES)


def register() -> None:
    dispatch.register()
    for operator in OPERATORS.values():
        if operator.schema.is_pytorchs:
            _implement_for_pytorch(operator)
            continue
        kernel = _update if written_names(operator.function) else _compute
        overloads = dict.fromkeys(schemas(operator), kernel)
        if operator.schema.has_out_overload:
            overloads[out_overload(operator)] = _compute_into
        is_a_task = operator.name in tasks.WORKSPACES
        for text, kernel in overloads.items():
            _define(text, partial(tasks.run, kernel) if is_a_task else kernel)
        if is_a_task:
            _define(workspace_schema(operator, tasks.WORKSPACES[operator.name]), tasks.workspace)
    composed.register()
    for formula in _COMPOSED:
        for text in formula.schemas():
            _define(text, partial(composed.run, formula))
    _private.operators.explain_missing_operators(torch.ops.npu, partial(missing.no_operator, NAMES))


def _implement_for_pytorch(operator: Operator) -> None:
    names = list(inspect.signature(operator.function).parameters)
    kernel = partial(_update_for_pytorch, operator.name, names, written_names(operator.function))
    _ATEN.impl(operator.name, kernel, "PrivateUse1")


def _define(text: str, kernel: Callable[..., Any]) -> None:
    name, schema = text.partition("(")[0], _private.operators.parse_schema(text)
    library = _LIBRARIES[NAMESPACES[schema.name]]
    library.define(text)
    library.impl(name, partial(kernel, schema), "CompositeImplicitAutograd")
    # `torch.jit.trace` cannot record a result that is a number, so it records what this calls.
    if any(str(result.type) == "int" for result in schema.returns):
        library.impl(name, torch.library.fallthrough_kernel, "Tracer")


def number_arguments(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, what a call of that operator gives where its schema wants numbers."""
    if name not in OPERATORS:
        return {}
    schema = _widest_schema(name)
    given = _private.operators.given_by_name(schema, args, kwargs)
    numbers = [a.name for a in schema.arguments if "Tensor" not in str(a.type)]
    return {number: given[number] for number in numbers if number in given}


def call_converting_numbers(
    name: str, args: Any, kwargs: dict[str, Any], convert: Callable[[Any], Any]
) -> Any:
    """Calls an operator past its schema, so that `convert` may make tensors of those arguments."""
    schema = _widest_schema(name)
    given = _private.operators.given_by_name(schema, args, kwargs)
    given = {
        key: list(value) if isinstance(value, tuple) else value for key, value in given.items()
    }
    given |= {key: convert(given[key]) for key in number_arguments(name, args, kwargs)}
    return (_update if written_names(OPERATORS[name].function) else _compute)(schema, **given)


@cache
def _widest_schema(name: str) -> torch.FunctionSchema:
    operator = OPERATORS[name]
    return _private.operators.parse_schema(
        schemas(operator)[-1 if operator.schema.out_names else 0]
    )


def _split(name: str, arguments: dict[str, Any]) -> tuple[Call, list[Tensor]]:
    """The tensors are seen to be on one `npu`."""
    call, tensors = split(name, arguments)
    card.require(bool(tensors), f"{name} needs a tensor", "empty lists")
    devices.require_one_npu(name, tensors)
    return call, tensors


def _compute(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _private.operators.arguments_by_name(schema, args, kwargs)
    call, tensors = _split(schema.name, arguments)
    operator, stream = call.operator, None
    if operator.execution.draws and ask(operator.execution.draws, arguments):
        stream = dispatch.draw_stream(tensors[0].device)
    results = dispatch.results_of(call, tensors, stream)
    if len(schema.returns) > 1:
        return tuple(results)
    return results if isinstance(schema.returns[0].type, torch.ListType) else results[0]


def _compute_into(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    """A result that was not asked for is empty, and leaves its tensor of `out` as it is."""
    arguments = _private.operators.arguments_by_name(schema, args, kwargs)
    out, _ = arguments.pop("out"), arguments.pop("workspace")
    count = len(schema.returns)
    card.require(len(out) == count, f"out must hold {count} tensors", len(out))
    call, tensors = _split(schema.name, arguments)
    with torch.no_grad():
        results = dispatch.results_of(call, tensors, None)
        pairs = [pair for pair in zip(out, results, strict=True) if pair[1].shape != (0,)]
        for target, result in pairs:
            devices.require_one_npu(schema.name, [target, result])
            card.shape("out", target, *result.shape)
            card.dtypes(card.dtype_name(result), out=target)
        for target, result in pairs:
            target.copy_(result)
    return tuple(out)


def _update(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _private.operators.arguments_by_name(schema, args, kwargs)
    operator = OPERATORS[schema.name]
    if operator.schema.out_names:
        _gather_out(schema.name, operator.schema.out_names, arguments)
    if operator.execution.new_targets:
        arguments |= ask(operator.execution.new_targets, arguments)
    for name in operator.card.on_cpu:
        arguments[name] = _from_the_cpu(schema.name, name, arguments[name], args[0].device)
    if operator.execution.from_formats:
        formats = {name: _format_of(a) for name, a in arguments.items() if isinstance(a, Tensor)}
        arguments |= ask(operator.execution.from_formats, formats)
    marked = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    call, written, others = _split_written(schema.name, arguments, marked)
    if operator.autograd.differentiable == 0:
        dispatch.stop_gradients(schema.name, written, others)
    results = _write(call, written, others)
    returned = [*written, *results] if operator.schema.returns_written else results
    if not returned:
        return None
    return tuple(returned) if len(returned) > 1 else returned[0]


def _write(call: Call, written: list[Tensor], others: list[Tensor]) -> list[Any]:
    """Runs an operator that writes in place, and gives the results that it has besides."""
    if call.operator.execution.finds_rows:
        *results, places, rows = dispatch.results_of(call, [*written, *others], None)
        arguments = {"self": written[0], "indices": places[:, None], "updates": rows}
        scatter, written, others = _split_written("npu_scatter_nd_update_", arguments, ["self"])
        _write(scatter._replace(is_inner=True), written, others)
        return results
    with torch.no_grad():
        torch.ops.npujax.update(call.text(), written, others)
    if not call.operator.schema.results:
        return []
    return dispatch.results_of(call._replace(is_inner=True), [*written, *others], None)


def _from_the_cpu(operator: str, name: str, tensor: Tensor, device: torch.device) -> Tensor:
    has_values = _private.collectives.has_values(tensor)
    if not tensor.is_cpu and has_values:  # All the inputs of a traced module are on its device.
        _warnings.fails(f"on a card {operator} takes {name} on the CPU")
    if not (tensor.is_cpu and has_values and queues.defers(device.index)):
        return tensor.to(device)
    with _private.operators.inside_a_kernel():  # A graph keeps the values that they have now.
        return memory.on_device(tensor.detach().clone(), device.index)


def _format_of(tensor: Tensor) -> int | None:
    """What `npu_format_cast` gave it, if anything."""
    return getattr(tensor.untyped_storage(), "npu_format", None)


def _update_for_pytorch(name: str, names: list[str], marked: list[str], /, *args: Any) -> Tensor:
    arguments = dict(zip(names, args, strict=True))
    call, written, others = _split_written(name, arguments, marked)
    # PyTorch has already seen to autograd and the version counter.
    compute.update(call.text(), written, others)
    return written[0]


def _split_written(
    name: str, arguments: dict[str, Any], marked: list[str]
) -> tuple[Call, list[Tensor], list[Tensor]]:
    """The call, the tensors of the arguments that are `marked` as written, and the others."""
    written_first = {key: value for key, value in arguments.items() if key in marked}
    call, tensors = _split(name, written_first | arguments)
    count = sum(key in marked for key in call.tensor_names)
    return call, tensors[:count], tensors[count:]


def _gather_out(name: str, out_names: Sequence[str], arguments: dict[str, Any]) -> None:
    """Moves to `out` the tensors that were given by a keyword each."""
    out = arguments.get("out")
    keywords = [arguments.pop(key, None) for key in out_names]
    by_keyword = [tensor for tensor in keywords if tensor is not None]
    listed = ", ".join(out_names)
    if out is None and not by_keyword:
        raise RuntimeError(f"{name} is not implemented for Tensor; pass out=({listed})")
    written = arguments["out"] = [*(out or ()), *by_keyword]
    if len(written) != len(out_names) or (out and by_keyword):
        rule = f"out must hold the {len(out_names)} tensors ({listed})"
        raise RuntimeError(f"{rule}, but got {len(written)}")
    if by_keyword:
        *others, last = (f"{key}=" for key in out_names)
        _warnings.fails(
            f"on a card {name} has no {', '.join(others)} or {last}; pass out=({listed})"
        )
