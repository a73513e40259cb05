import numpy as np

import npujax
from npujax import reference
from tests.case import Case

OPERATORS = [
    Case(
        npujax.paged_attention,
        reference.paged_attention,
        {"query": "t,4,3", "key_pages": "4,2,2,3", "value_pages": "4,2,2,5", "sink": "4"},
        {"scale": 0.5},
        {"return_residual": True},
        per_token={
            "page_table": lambda tokens: (tokens[:, None] + np.array([[2, 0]], np.int32)) % 4,
            "key_lengths": lambda tokens: 1 + (2 * tokens + 2) % 4,
        },
        is_tokenwise=False,
        forward_kernels=("paged_decode",),
    ),
    Case(
        npujax.merge_attention,
        reference.merge_attention,
        {"outs": "2,t,5", "lses": "2,t"},
        is_tokenwise=False,
    ),
]
ASCEND = []
