"""Ascend's `torch_npu` training operators as jitted, functional JAX."""

from npujax import compat, optim
from npujax._core.switch import kernels
from npujax._ops.adam.api import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.linear.api import linear
from npujax._ops.mhc.api import mhc_head, mhc_post, mhc_pre
from npujax._ops.renorm.api import embedding_renorm
from npujax._ops.sinkhorn.api import mhc_sinkhorn

__all__ = [
    "apply_adam",
    "apply_adam_w",
    "bert_apply_adam",
    "compat",
    "embedding_renorm",
    "kernels",
    "linear",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
    "optim",
]
