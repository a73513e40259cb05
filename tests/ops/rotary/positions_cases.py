import npujax
from npujax import reference
from tests.case import Case

OPERATORS = [
    Case(
        npujax.rotary_embedding,
        reference.rotary_embedding,
        {"x": "t,2,5", "table": "6,4"},
        per_token={"positions": lambda tokens: (5 * tokens + 2) % 6},
        forward_kernels=("rotary",),
    )
]
ASCEND = []
