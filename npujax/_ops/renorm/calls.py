"""The family's rows of the table of example calls."""

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.renorm.api import embedding_renorm


def calls(size: Size) -> list[Call]:
    table, limit = {"weight": (TOKENS, size.width)}, {"max_norm": 1}
    many = {"indices": lambda tokens: (tokens[: size.outputs] % 1009) ** 2 % size.tokens}
    return [
        Call(embedding_renorm, table, limit, {"indices": [0, -1, 0], "norm_type": 2}, updates=True),
        Call(
            embedding_renorm,
            table,
            limit,
            per_token=many,
            updates=True,
            variant="embedding_renorm, many",
        ),
    ]
