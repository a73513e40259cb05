"""`torch.autocast("npu")`, with the rules that PyTorch has for CUDA, but for those a card lacks."""

from functools import partial, reduce
from typing import Any

import torch

from npujax.torch import _private, _warnings
from npujax.torch._private.operators import OpOverload, tree_leaves, tree_map_only

# PyTorch lists the operators that it casts, but not how. Those named in neither set go to float32.
_NARROW = {
    *("addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "einsum", "linear"),
    *("linalg_multi_dot", "linalg_vecdot", "matmul", "mm", "mv", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_tbc", "convolution", "_convolution"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell"),
    *("_thnn_fused_gru_cell", "_thnn_fused_lstm_cell", "scaled_dot_product_attention"),
}
_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put"),
    *("scatter_add", "tensordot", "vdot"),
}


def register(aten: torch.library.Library, anything: torch.library.Library) -> None:
    anything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in _private.operators.operators_with("AutocastCUDA"):
        name = _private.operators.name_of(op)
        if name != "rms_norm" and "upsample" not in name:
            aten.impl(op, partial(_cast_and_call, op), "AutocastPrivateUse1")


def _eligible(value: Any) -> bool:
    on_npu = isinstance(value, torch.Tensor) and value.device.type == "npu"
    return on_npu and value.is_floating_point() and value.dtype != torch.float64


def _cast_and_call(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    name = _private.operators.name_of(op)
    if name == "binary_cross_entropy":
        _warnings.fails(
            "a card refuses binary_cross_entropy and BCELoss under autocast; use"
            " binary_cross_entropy_with_logits or BCEWithLogitsLoss"
        )
    dtype = torch.get_autocast_dtype("npu") if name in _NARROW | _WIDEST else torch.float32
    if name in _WIDEST:
        dtypes = (t.dtype for t in tree_leaves((args, kwargs)) if _eligible(t))
        dtype = reduce(torch.promote_types, dtypes, dtype)
    with _private.operators.without_npu_autocast():
        if kwargs.get("dtype") is None:
            args, kwargs = tree_map_only(_eligible, lambda t: t.to(dtype), (args, kwargs))
        return op(*args, **kwargs)
