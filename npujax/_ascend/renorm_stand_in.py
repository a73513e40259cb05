"""`torch.embedding_renorm_` for the stand-in: the card's limits."""

from collections.abc import Iterator
from typing import Any

from npujax._ascend import renorm as ascend
from npujax._ascend.common import card


def _limits(input: Any, indices: Any, **_: Any) -> None:
    """The table has two axes, and the indices are int32 or int64."""
    card.ranks(2, input=input)
    card.dtypes("int32", "int64", indices=indices)


def _warnings(input: Any, **_: Any) -> Iterator[str]:
    return card.float64_warnings("embedding_renorm_", input)


OPERATORS = [
    card.Operator(ascend.embedding_renorm_, is_pytorchs=True, limits=_limits, warnings=_warnings)
]
