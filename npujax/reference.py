"""Each operator's formula in float64 NumPy, to read and to test against.

The arguments and results are the operators' own, and any array may be a list. Nothing is checked,
so a bad argument gets NumPy's error, and nothing is rounded.
"""

from npujax._ops.activation.reference import clipped_swiglu, fast_gelu, geglu, swiglu
from npujax._ops.adam.reference import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.attention.reference import attention, packed_attention, scaled_masked_softmax
from npujax._ops.kv_cache.reference import merge_attention, paged_attention, read_pages, write_pages
from npujax._ops.loss.reference import cross_entropy, linear_cross_entropy
from npujax._ops.matmul.reference import grouped_matmul, linear, quantized_matmul
from npujax._ops.mhc.reference import mhc_head, mhc_post, mhc_pre, mhc_sinkhorn
from npujax._ops.moe.reference import moe_gate, moe_permute, moe_unpermute
from npujax._ops.norm.reference import add_rms_norm, rms_norm
from npujax._ops.quantization.reference import quantize
from npujax._ops.recurrent.reference import causal_conv1d, gated_delta_rule
from npujax._ops.renorm.reference import embedding_renorm
from npujax._ops.rotary.reference import rotary_embedding, rotary_mul
from npujax._ops.sampling.reference import top_k_top_p
from npujax._ops.sparse.reference import index_top_k, sparse_attention

__all__ = [
    "add_rms_norm",
    "apply_adam",
    "apply_adam_w",
    "attention",
    "bert_apply_adam",
    "causal_conv1d",
    "clipped_swiglu",
    "cross_entropy",
    "embedding_renorm",
    "fast_gelu",
    "gated_delta_rule",
    "geglu",
    "grouped_matmul",
    "index_top_k",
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
    "packed_attention",
    "paged_attention",
    "quantize",
    "quantized_matmul",
    "read_pages",
    "rms_norm",
    "rotary_embedding",
    "rotary_mul",
    "scaled_masked_softmax",
    "sparse_attention",
    "swiglu",
    "top_k_top_p",
    "write_pages",
]
