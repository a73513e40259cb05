"""The family's rows of the table of example calls."""

from functools import partial
from typing import Any

import numpy as np

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.moe.api import moe_permute, moe_unpermute
from npujax._ops.moe.gating import moe_gate


def calls(size: Size) -> list[Call]:
    groups, experts = size.groups, 3 * size.groups
    gate = {"k": 2, "groups": groups, "top_groups": 2, "group_score": "top2", "normalize": True}
    return [
        Call(
            moe_gate,
            {"logits": (TOKENS, experts), "bias": (experts,)},
            {"scale": 2.5, "eps": 0.25},
            gate,
        ),
        # An id of `num_experts` drops that copy.
        Call(
            moe_permute,
            {"tokens": (TOKENS, size.width)},
            options={"num_experts": groups},
            per_token={"expert_ids": partial(_two_each, groups + 1)},
        ),
        Call(
            moe_unpermute,
            {"probs": (TOKENS, 2), "permuted": (size.outputs, size.width)},
            per_token={"positions": partial(_two_each, size.outputs)},
            in_float32=["probs"],
        ),
    ]


def _two_each(bound: int, tokens: Any) -> Any:
    return (tokens[:, None] * 5 + np.array([[2, 0]], np.int32)) % bound
