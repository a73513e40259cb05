"""Ascend's `torch_npu` training operators as jitted, functional JAX."""

from npujax import compat, optim, reference
from npujax._core import native as _native
from npujax._core.decisions import explain
from npujax._core.primitive import products_saveable
from npujax._core.switch import kernels
from npujax._ops.activation.api import fast_gelu, geglu, swiglu
from npujax._ops.adam.api import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.attention.api import attention, packed_attention
from npujax._ops.grouped.api import grouped_matmul
from npujax._ops.linear.api import linear
from npujax._ops.loss.api import cross_entropy
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.moe.api import moe_permute, moe_unpermute
from npujax._ops.norm.api import add_rms_norm, rms_norm
from npujax._ops.renorm.api import embedding_renorm
from npujax._ops.rotary.api import rotary_mul
from npujax._ops.sinkhorn.api import mhc_sinkhorn
from npujax._ops.softmax.api import scaled_masked_softmax

__version__ = "0.3.0"

__all__ = [
    "add_rms_norm",
    "apply_adam",
    "apply_adam_w",
    "attention",
    "bert_apply_adam",
    "compat",
    "cross_entropy",
    "embedding_renorm",
    "explain",
    "fast_gelu",
    "geglu",
    "grouped_matmul",
    "kernels",
    "linear",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
    "moe_permute",
    "moe_unpermute",
    "optim",
    "packed_attention",
    "products_saveable",
    "reference",
    "rms_norm",
    "rotary_mul",
    "scaled_masked_softmax",
    "swiglu",
]

_native.register_with_xla()
