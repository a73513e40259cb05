import numpy as np

import npujax
from npujax import reference
from tests.case import Case

INDICES = np.array([[[3, 0, -1], [1, 4, 2]]], np.int32)
OPERATORS = [
    Case(
        npujax.index_top_k,
        reference.index_top_k,
        {"query": "t,2,6,4", "key": "t,5,1,4", "weights": "t,2,6"},
        options={"k": 3},
    ),
    Case(
        npujax.sparse_attention,
        reference.sparse_attention,
        {"query": "t,2,2,4", "key": "t,5,1,4", "value": "t,5,1,5"},
        {"scale": 0.5},
        {"is_causal": True, "return_residual": True},
        per_token={"indices": lambda tokens: 0 * tokens[:, None, None] + INDICES},
        forward_kernels=("attention_forward",),
        backward_kernels=("attention_backward",),
    ),
]
ASCEND = []
