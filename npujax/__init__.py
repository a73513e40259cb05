"""Ascend's `torch_npu` training operators as jitted, functional JAX."""

from npujax import compat, optim, reference
from npujax._cpu import native as _native
from npujax._dispatch.decisions import explain
from npujax._dispatch.primitive import products_saveable
from npujax._dispatch.switch import kernels
from npujax._ops.activation.api import fast_gelu, geglu, swiglu
from npujax._ops.activation.clipped import clipped_swiglu
from npujax._ops.adam.api import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.attention.api import attention, packed_attention
from npujax._ops.attention.softmax import scaled_masked_softmax
from npujax._ops.kv_cache.merge import merge_attention
from npujax._ops.kv_cache.paged import paged_attention
from npujax._ops.kv_cache.pages import read_pages, write_pages
from npujax._ops.loss.api import cross_entropy
from npujax._ops.loss.fused import linear_cross_entropy
from npujax._ops.matmul.grouped import grouped_matmul
from npujax._ops.matmul.linear import linear
from npujax._ops.matmul.quantized import quantized_matmul
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.mhc.sinkhorn import mhc_sinkhorn
from npujax._ops.moe.api import moe_permute, moe_unpermute
from npujax._ops.moe.gating import moe_gate
from npujax._ops.norm.api import add_rms_norm, rms_norm
from npujax._ops.quantization.api import quantize
from npujax._ops.quantization.weight import QuantizedWeight, quantize_weight
from npujax._ops.recurrent.conv import causal_conv1d
from npujax._ops.recurrent.delta import gated_delta_rule
from npujax._ops.renorm.api import embedding_renorm
from npujax._ops.rotary.api import rotary_embedding, rotary_mul
from npujax._ops.sampling.api import top_k_top_p
from npujax._ops.sparse.api import index_top_k, sparse_attention

__version__ = "0.4.0"

__all__ = [
    "QuantizedWeight",
    "add_rms_norm",
    "apply_adam",
    "apply_adam_w",
    "attention",
    "bert_apply_adam",
    "causal_conv1d",
    "clipped_swiglu",
    "compat",
    "cross_entropy",
    "embedding_renorm",
    "explain",
    "fast_gelu",
    "gated_delta_rule",
    "geglu",
    "grouped_matmul",
    "index_top_k",
    "kernels",
    "linear",
    "linear_cross_entropy",
    "merge_attention",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
    "moe_gate",
    "moe_permute",
    "moe_unpermute",
    "optim",
    "packed_attention",
    "paged_attention",
    "products_saveable",
    "quantize",
    "quantize_weight",
    "quantized_matmul",
    "read_pages",
    "reference",
    "rms_norm",
    "rotary_embedding",
    "rotary_mul",
    "scaled_masked_softmax",
    "sparse_attention",
    "swiglu",
    "top_k_top_p",
    "write_pages",
]

_native.register_with_xla()
