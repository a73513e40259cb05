"""Each operator's formula in float64 NumPy, to read and to test against.

The arguments are the operators' own. Nothing is checked, and nothing is rounded.
"""

from npujax._ops.adam.reference import apply_adam, apply_adam_w, bert_apply_adam
from npujax._ops.linear.reference import linear
from npujax._ops.mhc.reference import mhc_head, mhc_post, mhc_pre
from npujax._ops.renorm.reference import embedding_renorm
from npujax._ops.sinkhorn.reference import mhc_sinkhorn

__all__ = [
    "apply_adam",
    "apply_adam_w",
    "bert_apply_adam",
    "embedding_renorm",
    "linear",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "mhc_sinkhorn",
]
