"""The indexer and sparse attention for the stand-in: the card's limits."""

from collections.abc import Iterator
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.sparse import operators as ascend


def _common_limits(query: Any, key: Any, width: int, others: dict[str, Any]) -> None:
    card.halves(query=query)
    card.not_empty(query, "query")
    card.not_empty(key, "key")
    card.ranks(3, 4, query=query)
    card.require(query.shape[-1] == width, f"D must be {width}", query.shape[-1])
    kinds = "actual_seq_lengths", "block_table", "sparse_indices"
    card.dtypes("int32", **{name: t for name, t in others.items() if name.startswith(kinds)})


def _indexer_limits(query: Any, key: Any, **others: Any) -> None:
    """`query` is float16 or bfloat16, the integers are int32, nothing is empty, and `D` is 128."""
    _common_limits(query, key, 128, others)


def _attention_limits(query: Any, key: Any, query_rope: Any, **others: Any) -> None:
    """`query` is float16 or bfloat16, the integers are int32, nothing is empty, and `D` is 512,
    with ropes of 64.
    """
    _common_limits(query, key, 512, others)
    rope = None if query_rope is None else tuple(query_rope.shape[-1:])
    card.require(rope == (64,), "query_rope must have a width of 64", rope)


def _no_gradient_through_pages(block_table: Any, **_: Any) -> Iterator[str]:
    if block_table is not None:
        raise NotImplementedError("a gradient through a block_table is not implemented")
    return iter(())


OPERATORS = [
    card.Operator(
        ascend.npu_lightning_indexer,
        "Tensor indices, Tensor values",
        limits=_indexer_limits,
        backward_warnings=_no_gradient_through_pages,
    ),
    card.Operator(
        ascend.npu_sparse_flash_attention,
        "Tensor out, Tensor softmax_max, Tensor softmax_sum",
        differentiable=1,
        limits=_attention_limits,
        backward_warnings=_no_gradient_through_pages,
    ),
]
