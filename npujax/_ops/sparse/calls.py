"""The family's rows of the table of example calls."""

import numpy as np

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.sparse.api import index_top_k, sparse_attention


def calls(size: Size) -> list[Call]:
    width = size.even_head_width
    key = TOKENS, 5, 1, width  # The batch stands for the tokens.
    listed = np.array([[[3, 0, -1], [1, 4, 2]]], np.int32)
    return [
        Call(
            index_top_k,
            {"query": (TOKENS, 2, 6, width), "key": key, "weights": (TOKENS, 2, 6)},
            options={"k": 3},
        ),
        Call(
            sparse_attention,
            {
                "query": (TOKENS, 2, size.heads, width),
                "key": key,
                "value": (TOKENS, 5, 1, size.value_width),
            },
            {"scale": 0.5},
            {"is_causal": True, "return_residual": True},
            per_token={"indices": lambda tokens: 0 * tokens[:, None, None] + listed},
        ),
    ]
