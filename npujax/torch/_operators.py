"""Ascend's operators as `torch.ops.npu.*`, each computed by its namesake in `npujax.compat`."""

import re
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import torch
from torch import Tensor

from npujax import compat
from npujax._core import card
from npujax._ops.activation import ascend as activation
from npujax._ops.adam import ascend as adam
from npujax._ops.attention import schemas as attention
from npujax._ops.grouped import ascend as grouped
from npujax._ops.linear import ascend as linear
from npujax._ops.loss import ascend as loss
from npujax._ops.mhc import ascend as mhc
from npujax._ops.moe import ascend as moe
from npujax._ops.norm import ascend as norm
from npujax._ops.renorm import ascend as renorm
from npujax._ops.rotary import ascend as rotary
from npujax._ops.sinkhorn import ascend as sinkhorn
from npujax._ops.softmax import ascend as softmax
from npujax.torch import _bridge, _devices

_Rule = Callable[..., None] | None

_FAMILIES = (
    activation,
    adam,
    attention,
    grouped,
    linear,
    loss,
    mhc,
    moe,
    norm,
    rotary,
    sinkhorn,
    softmax,
)
_OPERATORS = [operator for family in _FAMILIES for operator in family.OPERATORS]
NAMES = sorted({re.split(r"[.(]", operator.schema)[0] for operator in _OPERATORS})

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
    for operator in _OPERATORS:
        schema = operator.schema
        name, _, rest = schema.partition("(")
        pure = "->" in schema
        forms = [f"{name}{form}({rest[:-1]}{end}" for form, end in _FORMS.items()]
        for text in [schema] if pure else forms:
            kernel = partial(_compute if pure else _update, torch._C.parse_schema(text), operator)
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
    # JAX would sort a plain dict, and errors name devices in the order of the arguments.
    return OrderedDict({**defaults, **dict(zip(defaults, args, strict=False)), **kwargs})


def _check(name: str, rule: _Rule, arguments: dict[str, Any]) -> torch.device:
    """Returns the device that the tensors are on."""
    leaves = jax.tree.leaves(list(arguments.values()))
    devices = [leaf.device for leaf in leaves if isinstance(leaf, Tensor)]
    card.require(bool(devices), f"{name} needs a tensor", "empty lists")
    device = _devices.common(devices)
    if device.type != "npu":
        raise NotImplementedError(f"{name} needs npu tensors, but got {device} ones; use .npu()")
    if rule:
        with _bridge.card_errors():
            rule(**arguments)
    return device


def _compute(
    schema: torch.FunctionSchema, operator: card.Operator, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = _by_name(schema, args, kwargs)
    if not torch.is_grad_enabled():  # Some limits hold only where a gradient is needed.
        arguments = jax.tree.map(_detached, arguments)
    device = _check(schema.name, operator.limits, arguments)
    if operator.draws and operator.draws(**arguments):
        seed, offset = _devices.next_dropout_stream(device.index)
        arguments |= {"seed": card.DrawnSeed(seed), "offset": offset}
    return _bridge.call(getattr(compat, schema.name), operator, schema, arguments)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _update(
    schema: torch.FunctionSchema, operator: card.Operator, /, *args: Any, **kwargs: Any
) -> Any:
    if not schema.overload_name:
        raise RuntimeError(f"{schema.name} is not implemented for Tensor; pass out=(var, m, v)")
    arguments = _by_name(schema, args, kwargs)
    out = arguments.pop("out") if "out" in arguments else [arguments.pop(name) for name in _STATE]
    if len(out) != 3:
        raise RuntimeError(f"out must hold the three tensors (var, m, v), but got {len(out)}")
    _check(schema.name, operator.limits, {**dict(zip(_STATE, out, strict=True)), **arguments})
    _bridge.call_in_place(getattr(compat, schema.name), {**arguments, "out": out}, out)
    return tuple(out)


def _renorm(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    arguments = {"input": input, "indices": indices, "max_norm": max_norm, "norm_type": norm_type}
    _check("embedding_renorm_", renorm.limits, arguments)
    # PyTorch has already seen to autograd and the version counter.
    _bridge.call_in_place(compat.embedding_renorm_, arguments, written=[])
    return input
