"""Ascend's `torch_npu` training operators as jitted, functional JAX."""

from npujax import compat, optim
from npujax._ops.adam import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.linear import linear
from npujax._ops.mhc_post import mhc_post
from npujax._ops.renorm import embedding_renorm

__all__ = [
    "apply_adam",
    "apply_adam_w",
    "bert_apply_adam",
    "compat",
    "embedding_renorm",
    "linear",
    "mhc_post",
    "optim",
]
