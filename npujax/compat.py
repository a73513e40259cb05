"""The operators under `torch_npu`'s names and argument orders, with `out=`.

`out` is `(var, m, v)`. A `jax.Ref` or NumPy array in it is written in place and returned. A
`jax.Array` is left as it is, and its result is returned. A refused call writes nothing. Any other
array argument may be a `jax.Ref` too, and is only read.
"""

from npujax._ops.adam.ascend import npu_apply_adam, npu_apply_adam_w, npu_bert_apply_adam
from npujax._ops.linear.ascend import npu_linear, npu_linear_backward
from npujax._ops.mhc.ascend import (
    npu_mhc_post,
    npu_mhc_post_backward,
    npu_mhc_pre,
    npu_mhc_pre_backward,
)
from npujax._ops.renorm.ascend import embedding_renorm_
from npujax._ops.sinkhorn.ascend import npu_mhc_sinkhorn

__all__ = [
    "embedding_renorm_",
    "npu_apply_adam",
    "npu_apply_adam_w",
    "npu_bert_apply_adam",
    "npu_linear",
    "npu_linear_backward",
    "npu_mhc_post",
    "npu_mhc_post_backward",
    "npu_mhc_pre",
    "npu_mhc_pre_backward",
    "npu_mhc_sinkhorn",
]
