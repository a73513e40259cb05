"""Ascend's `torch_npu` training operators as jitted, functional JAX."""

from npujax import compat, optim
from npujax._ops.adam import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.linear import linear
from npujax._ops.mhc_post import mhc_post
from npujax._ops.mhc_pre import mhc_head, mhc_pre
from npujax._ops.renorm import embedding_renorm
from npujax._ops.sinkhorn import mhc_sinkhorn

__all__ = [
    "apply_adam",
    "apply_adam_w",
    "bert_apply_adam",
    "compat",
    "embedding_renorm",
    "linear",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
    "optim",
]
