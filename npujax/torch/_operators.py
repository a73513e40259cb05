"""Ascend's operators as `torch.ops.npu.*`, each computed by its namesake in `npujax.compat`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npujax import compat
from npujax.torch import _bridge, _card, _devices

_Rule = Callable[..., None] | None

# Each operator's schema, and what the card refuses of it. With no result stated, it writes `out`.
_TABLE: dict[str, _Rule] = {
    "npu_apply_adam(float beta1_power, float beta2_power, float lr, float beta1, float beta2,"
    " float epsilon, Tensor grad, bool? use_locking, bool? use_nesterov)": None,
    "npu_apply_adam_w(float beta1_power, float beta2_power, float lr, float weight_decay,"
    " float beta1, float beta2, float epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad,"
    " bool? maximize)": None,
    "npu_bert_apply_adam(float lr, float beta1, float beta2, float epsilon, Tensor grad,"
    " float max_grad_norm, float global_grad_norm, float weight_decay, float? step_size=None,"
    " int adam_mode=0)": _card.bert_apply_adam,
    "npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor": _card.linear,
    "npu_linear_backward(Tensor grad, Tensor input, Tensor weight)"
    " -> (Tensor, Tensor)": _card.linear,
    "npu_mhc_post(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor": _card.mhc_post,
    "npu_mhc_post_backward(Tensor grad_y, Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post)"
    " -> (Tensor, Tensor, Tensor, Tensor)": _card.mhc_post_backward,
    "npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, int num_iters=20, int out_flag=0)"
    " -> (Tensor, Tensor?, Tensor?)": _card.mhc_sinkhorn,
    "npu_mhc_pre(Tensor x, Tensor phi, Tensor alpha, Tensor bias, *, Tensor? gamma=None,"
    " float norm_eps=1e-6, float hc_eps=1e-6, int out_flag=0, int inner_precise=0)"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)": _card.mhc_pre,
    "npu_mhc_pre_backward(Tensor x, Tensor phi, Tensor alpha, Tensor grad_h_in, Tensor grad_h_post,"
    " Tensor? grad_h_res, Tensor inv_rms, Tensor h_mix, Tensor h_pre, Tensor h_post,"
    " Tensor? gamma=None, float hc_eps=1e-6, Tensor? grad_x_post=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)": _card.mhc_pre_backward,
}
NAMES = sorted(schema.partition("(")[0] for schema in _TABLE)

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
    for schema, rule in _TABLE.items():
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
    _check("embedding_renorm_", _card.embedding_renorm, arguments)
    # PyTorch has already seen to autograd and the version counter.
    _bridge.call_in_place(compat.embedding_renorm_, arguments, written=[])
    return input
