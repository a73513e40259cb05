"""Ascend's operators as `torch.ops.npu.*`, each computed by its namesake in `npujax.compat`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npujax import compat
from npujax._ops.adam import ascend as adam
from npujax._ops.linear import ascend as linear
from npujax._ops.mhc import ascend as mhc
from npujax._ops.renorm import ascend as renorm
from npujax._ops.sinkhorn import ascend as sinkhorn
from npujax.torch import _bridge, _devices

_Rule = Callable[..., None] | None

_OPERATORS = [operator for family in (adam, linear, mhc, sinkhorn) for operator in family.OPERATORS]
NAMES = sorted(operator.schema.partition("(")[0] for operator in _OPERATORS)

_STATE = "var", "m", "v"
# The forms of an operator that writes: without `out`, with Ascend's three keywords, and with `out`.
_FORMS = {
    "": ") -> (Tensor, Tensor, Tensor)",
    ".out": ", *, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v)"
    " -> (Tensor(a!), Tensor(b!), Tensor(c!))",
    ".out_list": ", *, Tensor(a!)[] out) -> (Tensor(a!), Tensor(a!), Tensor(a!))",
}


def lacking(name: str) -> str:
    return (
        f"the npujax stand-in for torch_npu has no {name}. Its operators are {', '.join(NAMES)}"
        " and torch.embedding_renorm_"
    )


def register(npu: torch.library.Library, aten: torch.library.Library) -> None:
    for schema, rule in _OPERATORS:
        name, _, rest = schema.partition("(")
        pure = "->" in schema
        forms = [f"{name}{form}({rest[:-1]}{end}" for form, end in _FORMS.items()]
        for text in [schema] if pure else forms:
            kernel = partial(_compute if pure else _update, torch._C.parse_schema(text), rule)
            npu.define(text)
            npu.impl(text.partition("(")[0], kernel, "CompositeImplicitAutograd")
    aten.impl("embedding_renorm_", _renorm, "PrivateUse1")
    torch.ops.npu.__class__ = _Namespace


class _Namespace(torch._ops._OpNamespace):
    def __getattr__(self, op_name: str) -> Any:
        try:
            return super().__getattr__(op_name)
        except AttributeError:
            raise AttributeError(lacking(op_name)) from None


def _by_name(schema: torch.FunctionSchema, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = {a.name: a.default_value for a in schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _check(name: str, rule: _Rule, arguments: dict[str, Any]) -> None:
    device = _devices.common(a.device for a in arguments.values() if isinstance(a, Tensor))
    if device.type != "npu":
        raise NotImplementedError(f"{name} needs npu tensors, but got {device} ones; use .npu()")
    if rule:
        rule(**arguments)


def _compute(schema: torch.FunctionSchema, rule: _Rule, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _by_name(schema, args, kwargs)
    _check(schema.name, rule, arguments)
    results = _bridge.call(getattr(compat, schema.name), arguments)
    return results if len(results) > 1 else results[0]


def _update(schema: torch.FunctionSchema, rule: _Rule, /, *args: Any, **kwargs: Any) -> Any:
    if not schema.overload_name:
        raise RuntimeError(f"{schema.name} is not implemented for Tensor; pass out=(var, m, v)")
    arguments = _by_name(schema, args, kwargs)
    out = arguments.pop("out") if "out" in arguments else [arguments.pop(name) for name in _STATE]
    if len(out) != 3:
        raise RuntimeError(f"out must hold the three tensors (var, m, v), but got {len(out)}")
    _check(schema.name, rule, {**dict(zip(_STATE, out, strict=True)), **arguments})
    _bridge.call_in_place(getattr(compat, schema.name), {**arguments, "out": out}, out)
    return tuple(out)


def _renorm(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    arguments = {"input": input, "indices": indices, "max_norm": max_norm, "norm_type": norm_type}
    _check("embedding_renorm_", renorm.limits, arguments)
    # PyTorch has already seen to autograd and the version counter.
    _bridge.call_in_place(compat.embedding_renorm_, arguments, written=[])
    return input
