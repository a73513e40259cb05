"""Those of vllm-ascend's compiled kernels that it calls even where its library has not loaded."""

from typing import Any

import torch
from torch import Tensor

from npujax.torch import _missing, _private

_NAMESPACE = "_C_ascend"
_LIBRARY = _private.dynamo.Library(_NAMESPACE, "FRAGMENT")


def register() -> None:
    for schema, kernel in _KERNELS.items():
        _LIBRARY.impl(_LIBRARY.define(schema), kernel, "CompositeImplicitAutograd")
    _private.operators.explain_missing_operators(getattr(torch.ops, _NAMESPACE), _no_kernel)


def _no_kernel(name: str) -> AttributeError:
    owner = f"torch.ops.{_NAMESPACE}"
    text = f"{_missing.message(f'{owner}.{name}')}, which vllm-ascend compiles for a card"
    return _missing.no_attribute(owner, name, text)


def _gate(x: Tensor, k: int, *, bias_opt: Tensor | None = None, **options: Any) -> Any:
    return torch.ops.npu.npu_moe_gating_top_k(x, k, bias=bias_opt, **options)


def _route(
    x: Tensor,
    expert_idx: Tensor,
    *,
    quant_mode: int = 0,
    active_expert_range: list[int] | None = None,
    **options: Any,
) -> Any:
    return torch.ops.npu.npu_moe_init_routing_v2(
        x,
        expert_idx,
        quant_mode=quant_mode,
        active_expert_range=active_expert_range or [],
        **options,
    )


# An argument that has its default is not passed on, so the defaults are those of Ascend's operator.
_KERNELS = {
    "moe_gating_top_k(Tensor x, int k, *, int k_group=1, int group_count=1,"
    " int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False,"
    " float routed_scaling_factor=1.0, float eps=1e-20, Tensor? bias_opt=None)"
    " -> (Tensor, Tensor, Tensor)": _gate,
    "npu_moe_init_routing_custom(Tensor x, Tensor expert_idx, *, Tensor? scale=None,"
    " Tensor? offset=None, int active_num=-1, int expert_capacity=-1, int expert_num=-1,"
    " int drop_pad_mode=0, int expert_tokens_num_type=0, bool expert_tokens_num_flag=False,"
    " int quant_mode=0, int[]? active_expert_range=None, int row_idx_type=0)"
    " -> (Tensor, Tensor, Tensor, Tensor)": _route,
}
