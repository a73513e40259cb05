import npujax
from npujax import reference
from tests.case import Case

OPERATORS = [
    Case(
        npujax.moe_gate,
        reference.moe_gate,
        {"logits": "t,9", "bias": "9"},
        {"scale": 2.5, "eps": 0.25},
        {"k": 2, "groups": 3, "top_groups": 2, "group_score": "top2", "normalize": True},
    )
]
ASCEND = []
