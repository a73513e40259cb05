"""The operators under `torch_npu`'s names and argument orders, with `out=`.

`out` is `(var, m, v)`. A `jax.Ref` or NumPy array in it is written in place and returned. A
`jax.Array` is left as it is, and its result is returned. A refused call writes nothing. Any other
array or number may be a `jax.Ref` too, and is only read. A flag of the Adam and mHC operators may
be None, which is false. Arrays that are committed to different devices are a `RuntimeError`.
"""

from npujax._ops.activation.ascend import (
    fast_gelu,
    npu_fast_gelu,
    npu_geglu,
    npu_gelu,
    npu_gelu_backward,
    npu_swiglu,
    npu_swiglu_backward,
)
from npujax._ops.adam.ascend import npu_apply_adam, npu_apply_adam_w, npu_bert_apply_adam
from npujax._ops.attention.ascend import (
    _npu_dropout_gen_mask,
    npu_fusion_attention,
    npu_fusion_attention_grad,
    npu_fusion_attention_grad_v2,
    npu_fusion_attention_v2,
)
from npujax._ops.grouped.ascend import npu_grouped_matmul
from npujax._ops.linear.ascend import npu_linear, npu_linear_backward
from npujax._ops.loss.ascend import npu_cross_entropy_loss
from npujax._ops.mhc.ascend import (
    npu_mhc_post,
    npu_mhc_post_backward,
    npu_mhc_pre,
    npu_mhc_pre_backward,
)
from npujax._ops.moe.ascend import npu_moe_token_permute, npu_moe_token_unpermute
from npujax._ops.norm.ascend import npu_add_rms_norm, npu_rms_norm, npu_rms_norm_backward
from npujax._ops.renorm.ascend import embedding_renorm_
from npujax._ops.rotary.ascend import npu_rotary_mul
from npujax._ops.sinkhorn.ascend import npu_mhc_sinkhorn
from npujax._ops.softmax.ascend import npu_scaled_masked_softmax

__all__ = [
    "_npu_dropout_gen_mask",
    "embedding_renorm_",
    "fast_gelu",
    "npu_add_rms_norm",
    "npu_apply_adam",
    "npu_apply_adam_w",
    "npu_bert_apply_adam",
    "npu_cross_entropy_loss",
    "npu_fast_gelu",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fusion_attention_grad_v2",
    "npu_fusion_attention_v2",
    "npu_geglu",
    "npu_gelu",
    "npu_gelu_backward",
    "npu_grouped_matmul",
    "npu_linear",
    "npu_linear_backward",
    "npu_mhc_post",
    "npu_mhc_post_backward",
    "npu_mhc_pre",
    "npu_mhc_pre_backward",
    "npu_mhc_sinkhorn",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_rms_norm",
    "npu_rms_norm_backward",
    "npu_rotary_mul",
    "npu_scaled_masked_softmax",
    "npu_swiglu",
    "npu_swiglu_backward",
]
