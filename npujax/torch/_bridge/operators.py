"""`torch.ops.npu.*`, and the operators of PyTorch's own that npujax computes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npujax._core import card
from npujax._core.out import written_names
from npujax.torch import _private, _warnings
from npujax.torch._bridge import composed, compute, dispatch, fused_collectives, missing, one_liners
from npujax.torch._bridge.call import OPERATORS, Call, split
from npujax.torch._bridge.schemas import schemas
from npujax.torch._device import devices

_NPU, _ATEN = _private.Library("npu", "DEF"), _private.Library("aten", "IMPL")
_COMPOSED = [*one_liners.OPERATORS, *fused_collectives.OPERATORS]
# Those of `torch_npu` and `torch.ops.npu`.
NAMES = sorted(
    [name for name, operator in OPERATORS.items() if not operator.is_pytorchs]
    + [operator.name for operator in _COMPOSED]
)


def register() -> None:
    dispatch.register()
    for operator in OPERATORS.values():
        if operator.is_pytorchs:
            _implement_for_pytorch(operator)
            continue
        for text in schemas(operator):
            _define(text, _compute if operator.results else _update)
    composed.register()
    for formula in _COMPOSED:
        for text in formula.schemas():
            _define(text, partial(composed.run, formula))
    _private.explain_missing_operators(torch.ops.npu, partial(missing.no_operator, NAMES))


def _implement_for_pytorch(operator: card.Operator) -> None:
    names = list(inspect.signature(operator.function).parameters)
    kernel = partial(_update_for_pytorch, operator.name, names, written_names(operator.function))
    _ATEN.impl(operator.name, kernel, "PrivateUse1")


def _define(text: str, kernel: Callable[..., Any]) -> None:
    name, schema = text.partition("(")[0], _private.parse_schema(text)
    _NPU.define(text)
    _NPU.impl(name, partial(kernel, schema), "CompositeImplicitAutograd")
    # `torch.jit.trace` cannot record a result that is a number, so it records what this calls.
    if any(str(result.type) == "int" for result in schema.returns):
        _NPU.impl(name, torch.library.fallthrough_kernel, "Tracer")


def _split(name: str, arguments: dict[str, Any]) -> tuple[Call, list[Tensor]]:
    """The tensors are seen to be on one `npu`."""
    call, tensors = split(name, arguments)
    card.require(bool(tensors), f"{name} needs a tensor", "empty lists")
    devices.require_one_npu(name, tensors)
    return call, tensors


def _compute(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _private.arguments_by_name(schema, args, kwargs)
    call, tensors = _split(schema.name, arguments)
    operator, stream = call.operator, None
    if operator.draws and operator.draws(**arguments):
        stream = dispatch.draw_stream(tensors[0].device)
    results = dispatch.results_of(call, tensors, stream)
    if len(schema.returns) > 1:
        return tuple(results)
    return results if isinstance(schema.returns[0].type, torch.ListType) else results[0]


def _update(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _private.arguments_by_name(schema, args, kwargs)
    if out_names := OPERATORS[schema.name].out_names:
        _gather_out(schema.name, out_names, arguments)
    marked = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    call, written, others = _split_written(schema.name, arguments, marked)
    with torch.no_grad():
        torch.ops.npujax.update(call.text(), written, others)
    return tuple(written) if len(schema.returns) > 1 else written[0]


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


def _gather_out(name: str, out_names: tuple[str, ...], arguments: dict[str, Any]) -> None:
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
