"""Attention for inference, for the stand-in: the card's limits, and how a call is padded."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax._ascend.attention.fusion import COMPRESSED_MASK
from npujax._ascend.attention.stand_in import require_triangle
from npujax._ascend.common import card
from npujax._ascend.common.padding import Layout, Padding, Varying
from npujax._ascend.kv_cache import layouts, operators


def _limits(
    query: Any,
    key: Any,
    input_layout: str,
    atten_mask: Any,
    num_heads: int | None = None,
    num_query_heads: int = 1,
    block_table: Any = None,
    sparse_mode: int = 0,
    **_: Any,
) -> None:
    """The tensors are float16 or bfloat16, with at most 256 heads and `D` at most 512. A page has a
    multiple of 16 rows, and `block_table` is int32. A compressed mask is true above the diagonal
    and nowhere else.
    """
    if query.element_size() == 1:
        raise NotImplementedError(f"a query of {query.dtype} is not implemented")
    card.halves(query=query)
    heads = num_query_heads if num_heads is None else num_heads
    card.require(0 < heads <= 256, "the number of heads must be from 1 to 256", heads)
    letters = layouts.of_input_and_output(input_layout)[0]
    card.ranks(len(letters), query=query)
    width = query.shape[-1] // heads if "H" in letters else query.shape[-1]
    card.require(width <= 512, "D must be at most 512", width)
    card.dtypes("int32", block_table=block_table)
    if block_table is not None and key.ndim in (3, 4):
        card.require(
            key.shape[-2] % 16 == 0, "a page must have a multiple of 16 rows", key.shape[-2]
        )
    if sparse_mode in (2, 3, 4) and atten_mask is not None:
        require_triangle(atten_mask)


def _padding(
    query_name: str | None,
    key_name: str,
    /,
    query: Any,
    key: Any,
    input_layout: str,
    **others: Any,
) -> Padding | None:
    """Those are the names of the lengths. A cache, and a batch's queries, keep their sizes."""
    letters, out_letters = (input_layout.split("_") * 2)[:2]
    is_paged = others.get("block_table") is not None
    if query.ndim != len(letters) or not (is_paged or key.ndim == query.ndim):
        return None

    # Padding would make room for a length that is too long, and hide the error.
    def is_too_long(name: str, size: int) -> bool:
        return max(others[name] or [0]) > size

    def along(axis: str, of: str, varying: Varying) -> Layout:
        return (*[None] * of.index(axis), varying)

    arguments: dict[str, Layout] = {}
    results: dict[str, Layout] = {}
    changes = {}
    axis = "T" if "T" in letters else "S"
    if axis == "T" and query_name is not None and "T" in out_letters:
        tokens = Varying([query.shape[letters.index("T")]], least=8)
        if is_too_long(query_name, tokens.sizes[0]):
            return None
        arguments |= dict.fromkeys(["query", "query_rope"], along("T", letters, tokens))
        results["out"] = along("T", out_letters, tokens)
        if others.get("softmax_lse_flag") or others.get("return_softmax_lse"):
            results["lse"] = (tokens,)
    if not is_paged and axis in letters:
        keys = key.shape[letters.index(axis)]
        if is_too_long(key_name, keys):
            return None
        layout = along(axis, letters, Varying([keys]))
        arguments |= dict.fromkeys(["key", "value", "key_rope"], layout)
        if axis == "S" and not others[key_name]:
            changes[key_name] = [keys]
    for name in ("atten_mask", "pse_shift"):  # Their last axis is the keys'.
        corner = others[name]
        if corner is None or corner.ndim < 2 or not (is_paged or axis == "S"):
            continue
        if name == "atten_mask" and corner.shape[-2] == COMPRESSED_MASK[0]:
            continue
        if max(changes.get(key_name) or others[key_name] or [0]) > corner.shape[-1]:
            return None
        arguments[name] = (*[None] * (corner.ndim - 1), Varying(corner.shape[-1:]))
    return Padding(arguments, results, changes=changes) if arguments else None


def _operator(
    function: Callable[..., Any], results: str, query_name: str | None, key_name: str
) -> card.Operator:
    names = inspect.signature(function).parameters
    types = {name: "int?" for name in names if name.endswith("_dtype")}
    return card.Operator(
        function,
        results,
        types=types | {"actual_shared_prefix_len": "int[]?"},
        has_out_overload="," in results,
        differentiable=0,
        limits=_limits,
        padding=partial(_padding, query_name, key_name),
    )


_LENGTHS = "actual_seq_lengths", "actual_seq_lengths_kv"
OPERATORS = [
    _operator(operators.npu_fused_infer_attention_score, "Tensor out, Tensor lse", *_LENGTHS),
    _operator(
        operators.npu_fused_infer_attention_score_v2,
        "Tensor out, Tensor lse",
        "actual_seq_qlen",
        "actual_seq_kvlen",
    ),
    _operator(operators.npu_prompt_flash_attention, "Tensor out", *_LENGTHS),
    _operator(operators.npu_incre_flash_attention, "Tensor out", None, "actual_seq_lengths"),
]
