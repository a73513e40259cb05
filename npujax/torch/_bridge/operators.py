"""`torch.ops.npu.*`, and the one operator of PyTorch's own that npujax computes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npujax._core import card
from npujax.torch import _private, _warnings
from npujax.torch._bridge import compute, dispatch, in_jax, missing
from npujax.torch._bridge.call import OPERATORS, Call, split
from npujax.torch._device import devices

_NPU, _ATEN = _private.Library("npu", "DEF"), _private.Library("aten", "IMPL")

_STATE = "var", "m", "v"
_THREE_RESULTS = "-> (Tensor(a!), Tensor(a!), Tensor(a!))"
# The forms of an operator that writes: without `out`, with it, and with it or three keywords.
_FORMS = {
    "": ") -> (Tensor, Tensor, Tensor)",
    ".out_list": f", *, Tensor(a!)[] out) {_THREE_RESULTS}",
    ".out": ", *, Tensor(a!)? var=None, Tensor(a!)? m=None, Tensor(a!)? v=None,"
    f" Tensor(a!)[]? out=None) {_THREE_RESULTS}",
}


def register() -> None:
    dispatch.register()
    for operator in OPERATORS:
        name, _, rest = operator.schema.partition("(")
        is_pure = "->" in operator.schema
        forms = [f"{name}{form}({rest[:-1]}{end}" for form, end in _FORMS.items()]
        for text in [operator.schema] if is_pure else forms:
            _define(text, _compute if is_pure else _update)
    _ATEN.impl("embedding_renorm_", _renorm, "PrivateUse1")
    _private.explain_missing_operators(torch.ops.npu, missing.message)


def _define(text: str, kernel: Callable[..., Any]) -> None:
    name, schema = text.partition("(")[0], _private.parse_schema(text)
    _NPU.define(text)
    _NPU.impl(name, partial(kernel, schema), "CompositeImplicitAutograd")
    # `torch.jit.trace` cannot record a result that is a number, so it records what this calls.
    if any(str(result.type) == "int" for result in schema.returns):
        _NPU.impl(name, torch.library.fallthrough_kernel, "Tracer")


def _by_name(schema: torch.FunctionSchema, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {a.name: a.default_value for a in schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _split(name: str, arguments: dict[str, Any]) -> tuple[Call, list[Tensor]]:
    """The tensors are seen to be on one `npu`."""
    call, tensors = split(name, arguments)
    card.require(bool(tensors), f"{name} needs a tensor", "empty lists")
    device = devices.common(tensor.device for tensor in tensors)
    if device.type != "npu":
        raise NotImplementedError(f"{name} needs npu tensors, but got {device} ones; use .npu()")
    return call, tensors


def _compute(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(schema, args, kwargs)
    call, tensors = _split(schema.name, arguments)
    operator, stream = call.operator, None
    if operator.gradient_limits and torch.is_grad_enabled():
        with in_jax.card_errors():
            operator.gradient_limits(**arguments)
    if operator.draws and operator.draws(**arguments):
        stream = dispatch.draw_stream(tensors[0].device)
    results = dispatch.results_of(call, tensors, stream)
    if len(schema.returns) > 1:
        return tuple(results)
    return results if isinstance(schema.returns[0].type, torch.ListType) else results[0]


def _update(schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(schema, args, kwargs)
    out = arguments.pop("out", None)
    by_keyword = [t for name in _STATE if (t := arguments.pop(name, None)) is not None]
    if out is None and not by_keyword:
        raise RuntimeError(f"{schema.name} is not implemented for Tensor; pass out=(var, m, v)")
    written = [*(out or ()), *by_keyword]
    if len(written) != 3 or (out and by_keyword):
        raise RuntimeError(f"out must hold the three tensors (var, m, v), but got {len(written)}")
    if by_keyword:
        _warnings.warn(f"on a card {schema.name} has no var=, m= or v=; pass out=(var, m, v)")
    call, tensors = _split(schema.name, dict(zip(_STATE, written, strict=True)) | arguments)
    with torch.no_grad():
        torch.ops.npujax.update(call.text(), written, tensors[len(written) :])
    return tuple(written)


def _renorm(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    arguments = {"input": input, "indices": indices, "max_norm": max_norm, "norm_type": norm_type}
    call, _ = _split("embedding_renorm_", arguments)
    # PyTorch has already seen to autograd and the version counter.
    compute.update(call.text(), [input], [indices])
    return input
