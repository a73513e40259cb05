"""The operators under `torch_npu`'s names and argument orders, with `out=`.

The Adam operators write `out`, which is `(var, m, v)`, and some others write an argument, such as a
cache. A `jax.Ref`, an `nnx.Param` or a NumPy array there is written in place and returned. A
`jax.Array` cannot be written, so its new value is returned, and a call that throws that away is a
`TypeError`. A refused call writes nothing. Any other array or number may be a `jax.Ref` too, and is
only read. A flag of the Adam and mHC operators may be None, which is false. Arrays that are
committed to different devices are a `RuntimeError`.
"""

from npujax._ascend.activation import (
    fast_gelu,
    npu_clipped_swiglu,
    npu_fast_gelu,
    npu_geglu,
    npu_gelu,
    npu_gelu_backward,
    npu_swiglu,
    npu_swiglu_backward,
)
from npujax._ascend.adam import npu_apply_adam, npu_apply_adam_w, npu_bert_apply_adam
from npujax._ascend.attention.operators import (
    _npu_dropout_gen_mask,
    npu_fusion_attention,
    npu_fusion_attention_grad,
    npu_fusion_attention_grad_v2,
    npu_fusion_attention_v2,
)
from npujax._ascend.attention.softmax import npu_scaled_masked_softmax
from npujax._ascend.kv_cache.atb import (
    _npu_flash_attention,
    _npu_flash_attention_unpad,
    _npu_paged_attention,
    _npu_paged_attention_mla,
    npu_attention_update,
)
from npujax._ascend.kv_cache.caches import (
    _npu_reshape_and_cache,
    npu_scatter_nd_update,
    npu_scatter_nd_update_,
    npu_scatter_pa_kv_cache,
)
from npujax._ascend.kv_cache.gathers import npu_gather_pa_kv_cache, npu_paged_cache_load
from npujax._ascend.kv_cache.operators import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
    npu_incre_flash_attention,
    npu_prompt_flash_attention,
)
from npujax._ascend.loss import npu_cross_entropy_loss
from npujax._ascend.matmul.accumulating import _npu_matmul_add_fp32
from npujax._ascend.matmul.grouped import npu_grouped_matmul
from npujax._ascend.matmul.grouped_swiglu import (
    npu_grouped_matmul_swiglu_quant,
    npu_grouped_matmul_swiglu_quant_v2,
)
from npujax._ascend.matmul.linear import npu_linear, npu_linear_backward
from npujax._ascend.matmul.quantized import (
    npu_quant_matmul,
    npu_trans_quant_param,
    npu_weight_quant_batchmatmul,
)
from npujax._ascend.mhc.sinkhorn import npu_mhc_sinkhorn
from npujax._ascend.mhc.streams import (
    npu_mhc_post,
    npu_mhc_post_backward,
    npu_mhc_pre,
    npu_mhc_pre_backward,
)
from npujax._ascend.moe.gating import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax
from npujax._ascend.moe.permute import npu_moe_token_permute, npu_moe_token_unpermute
from npujax._ascend.moe.routing import npu_moe_init_routing_v2
from npujax._ascend.norm import npu_add_rms_norm, npu_rms_norm, npu_rms_norm_backward
from npujax._ascend.quantization.norms import npu_add_rms_norm_dynamic_quant, npu_add_rms_norm_quant
from npujax._ascend.quantization.operators import (
    npu_convert_weight_to_int4pack,
    npu_dynamic_block_quant,
    npu_dynamic_mx_quant,
    npu_dynamic_mx_quant_with_dual_axis,
    npu_dynamic_quant,
    npu_grouped_dynamic_mx_quant,
    npu_quantize,
)
from npujax._ascend.quantization.swiglu import npu_dequant_swiglu_quant, npu_swiglu_quant
from npujax._ascend.rearranging import (
    npu_confusion_transpose,
    npu_sign_bits_pack,
    npu_sign_bits_unpack,
    npu_transpose_batchmatmul,
)
from npujax._ascend.recurrent.delta import (
    npu_chunk_gated_delta_rule,
    npu_recurrent_gated_delta_rule,
    npu_recurrent_gated_delta_rule_functional,
)
from npujax._ascend.recurrent.fused_conv import npu_fused_causal_conv1d
from npujax._ascend.recurrent.masked_conv import (
    npu_masked_causal_conv1d,
    npu_masked_causal_conv1d_backward,
)
from npujax._ascend.renorm import embedding_renorm_
from npujax._ascend.rotary.atb import _npu_rotary_embedding
from npujax._ascend.rotary.mul import npu_rotary_mul
from npujax._ascend.rotary.positions import (
    npu_apply_rotary_pos_emb,
    npu_interleave_rope,
    npu_kv_rmsnorm_rope_cache,
    npu_mrope,
)
from npujax._ascend.sampling import npu_top_k_top_p
from npujax._ascend.sparse.operators import npu_lightning_indexer, npu_sparse_flash_attention

__all__ = [
    "_npu_dropout_gen_mask",
    "_npu_flash_attention",
    "_npu_flash_attention_unpad",
    "_npu_matmul_add_fp32",
    "_npu_paged_attention",
    "_npu_paged_attention_mla",
    "_npu_reshape_and_cache",
    "_npu_rotary_embedding",
    "embedding_renorm_",
    "fast_gelu",
    "npu_add_rms_norm",
    "npu_add_rms_norm_dynamic_quant",
    "npu_add_rms_norm_quant",
    "npu_apply_adam",
    "npu_apply_adam_w",
    "npu_apply_rotary_pos_emb",
    "npu_attention_update",
    "npu_bert_apply_adam",
    "npu_chunk_gated_delta_rule",
    "npu_clipped_swiglu",
    "npu_confusion_transpose",
    "npu_convert_weight_to_int4pack",
    "npu_cross_entropy_loss",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_block_quant",
    "npu_dynamic_mx_quant",
    "npu_dynamic_mx_quant_with_dual_axis",
    "npu_dynamic_quant",
    "npu_fast_gelu",
    "npu_fused_causal_conv1d",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fusion_attention_grad_v2",
    "npu_fusion_attention_v2",
    "npu_gather_pa_kv_cache",
    "npu_geglu",
    "npu_gelu",
    "npu_gelu_backward",
    "npu_grouped_dynamic_mx_quant",
    "npu_grouped_matmul",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_incre_flash_attention",
    "npu_interleave_rope",
    "npu_kv_rmsnorm_rope_cache",
    "npu_lightning_indexer",
    "npu_linear",
    "npu_linear_backward",
    "npu_masked_causal_conv1d",
    "npu_masked_causal_conv1d_backward",
    "npu_mhc_post",
    "npu_mhc_post_backward",
    "npu_mhc_pre",
    "npu_mhc_pre_backward",
    "npu_mhc_sinkhorn",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_init_routing_v2",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_mrope",
    "npu_paged_cache_load",
    "npu_prompt_flash_attention",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_recurrent_gated_delta_rule",
    "npu_recurrent_gated_delta_rule_functional",
    "npu_rms_norm",
    "npu_rms_norm_backward",
    "npu_rotary_mul",
    "npu_scaled_masked_softmax",
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    "npu_scatter_pa_kv_cache",
    "npu_sign_bits_pack",
    "npu_sign_bits_unpack",
    "npu_sparse_flash_attention",
    "npu_swiglu",
    "npu_swiglu_backward",
    "npu_swiglu_quant",
    "npu_top_k_top_p",
    "npu_trans_quant_param",
    "npu_transpose_batchmatmul",
    "npu_weight_quant_batchmatmul",
]
