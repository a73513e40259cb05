"""Attention for inference, for the stand-in: the card's limits, and how a call is padded."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from npujax._ascend.attention.fusion import COMPRESSED_MASK
from npujax._ascend.attention.stand_in import require_triangle
from npujax._ascend.common import card
from npujax._ascend.common.description import (
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)
from npujax._ascend.common.padding import Layout, Padding, Varying
from npujax._ascend.kv_cache import layouts, operators
from npujax._core.alignment import next_power_of_two


def _limits(
    query: Any,
    key: Any,
    input_layout: str,
    atten_mask: Any,
    num_heads: int,
    block_table: Any,
    sparse_mode: int | None,
    key_scale: Any,
    key_mode: int | None,
) -> None:
    """The floats are float16 or bfloat16, with at most 256 heads and `D` at most 512. A page has a
    multiple of 16 rows, and `block_table` is int32. A compressed mask is true above the diagonal
    and nowhere else. The scales of a quantized key have the dtype of `query` in mode 0, and are
    float32 in mode 1.
    """
    if query.element_size() == 1:
        raise NotImplementedError(f"a query of {query.dtype} is not implemented")
    card.halves(query=query)
    card.require(0 < num_heads <= 256, "the number of heads must be from 1 to 256", num_heads)
    letters = layouts.of_input_and_output(input_layout)[0]
    card.ranks(len(letters), query=query)
    width = query.shape[-1] // num_heads if "H" in letters else query.shape[-1]
    card.require(width <= 512, "D must be at most 512", width)
    card.dtypes("int32", block_table=block_table)
    if key_mode in (0, 1):
        scales = {"the keys' scale": key_scale}
        card.dtypes("float32" if key_mode == 1 else card.dtype_name(query), **scales)
    if block_table is not None and key.ndim in (3, 4, 5):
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
    block_table: Any,
    atten_mask: Any,
    pse_shift: Any,
    query_lengths: list[int] | None,
    key_lengths: list[int] | None,
    wants_lse: bool | None,
) -> Padding | None:
    """The first two name the lengths. A cache, and a dense sequence's queries, keep their sizes."""
    letters, out_letters = (input_layout.split("_") * 2)[:2]
    is_paged = block_table is not None
    if query.ndim != len(letters) or not (is_paged or key.ndim == query.ndim):
        return None

    # A mask, a bias and the scales of quantized keys may each have an axis for the sequences.
    is_plain = atten_mask is None and pse_shift is None and key.is_floating_point()
    if is_paged and is_plain and letters.startswith("B"):
        lengths = {query_name: query_lengths, key_name: key_lengths}
        given = {name: listed for name, listed in lengths.items() if name and listed}
        return _more_sequences(int(query.shape[0]), given, out_letters, wants_lse)

    # Padding would make room for a length that is too long, and hide the error.
    def is_too_long(lengths: list[int] | None, size: int) -> bool:
        return max(lengths or [0]) > size

    arguments: dict[str, Layout] = {}
    results: dict[str, Layout] = {}
    changes = {}
    axis = "T" if "T" in letters else "S"
    if axis == "T" and query_name and "T" in out_letters:
        tokens = Varying([query.shape[letters.index("T")]], least=8)
        if is_too_long(query_lengths, tokens.sizes[0]):
            return None
        arguments |= dict.fromkeys(["query", "query_rope"], _along("T", letters, tokens))
        results["out"] = _along("T", out_letters, tokens)
        if wants_lse:
            results["lse"] = (tokens,)
    if not is_paged and axis in letters:
        keys = key.shape[letters.index(axis)]
        if is_too_long(key_lengths, keys):
            return None
        layout = _along(axis, letters, Varying([keys]))
        arguments |= dict.fromkeys(["key", "value", "key_rope"], layout)
        if axis == "S" and not key_lengths:
            key_lengths = changes[key_name] = [keys]
    corners = {"atten_mask": atten_mask, "pse_shift": pse_shift}  # Their last axis is the keys'.
    for name, corner in corners.items():
        if corner is None or corner.ndim < 2 or not (is_paged or axis == "S"):
            continue
        if name == "atten_mask" and corner.shape[-2] == COMPRESSED_MASK[0]:
            continue
        if is_too_long(key_lengths, corner.shape[-1]):
            return None
        arguments[name] = (*[None] * (corner.ndim - 1), Varying(corner.shape[-1:]))
    return Padding(arguments, results, changes=changes) if arguments else None


def _more_sequences(
    batch: int, lengths: dict[str, list[int]], out_letters: str, wants_lse: bool | None
) -> Padding | None:
    """Adds sequences of no length. The operator ignores the lengths that it has no sequence for."""
    if "B" not in out_letters or any(1 < len(listed) < batch for listed in lengths.values()):
        return None
    sequences = Varying([batch], least=1)
    arguments = dict.fromkeys(["query", "query_rope", "block_table"], (sequences,))
    results = {"out": _along("B", out_letters, sequences)}
    if wants_lse:
        results["lse"] = (sequences,)
    zeros = [0] * (next_power_of_two(batch) - batch)
    changes = {}
    for name, listed in lengths.items():
        if zeros and len(listed) > 1:  # A single length stands for every sequence's.
            changes[name] = [*listed[:batch], *zeros, *listed[batch:]]
    return Padding(arguments, results, changes=changes)


def _along(axis: str, letters: str, varying: Varying) -> Layout:
    return (*[None] * letters.index(axis), varying)


def _operator(
    function: Callable[..., Any],
    limits: Callable[..., None],
    query_name: str | None,
    key_name: str,
    lse_flag: str | None = None,
) -> Operator:
    """The last three are its names for the lengths, and for the flag that asks for `lse`."""
    names = inspect.signature(function).parameters
    types = {name: "int?" for name in names if name.endswith("_dtype")}
    if "actual_shared_prefix_len" in names:
        types["actual_shared_prefix_len"] = "int[]?"
    results = ["out", "lse"] if lse_flag else ["out"]
    schema = Schema(results, types=types, has_out_overload=bool(lse_flag))
    padding = adapted(
        partial(_padding, query_name, key_name),
        query_lengths=query_name,
        key_lengths=key_name,
        wants_lse=lse_flag,
        block_table="block_table" if "block_table" in names else None,
    )
    return Operator(function, schema, CardRules(limits), Execution(padding), NO_BACKWARD)


_LENGTHS = "actual_seq_lengths", "actual_seq_lengths_kv"
OPERATORS = [
    _operator(
        operators.npu_fused_infer_attention_score,
        adapted(_limits, key_scale="key_antiquant_scale", key_mode="key_antiquant_mode"),
        *_LENGTHS,
        "softmax_lse_flag",
    ),
    _operator(
        operators.npu_fused_infer_attention_score_v2,
        adapted(
            _limits,
            num_heads="num_query_heads",
            key_scale="dequant_scale_key",
            key_mode="key_quant_mode",
        ),
        "actual_seq_qlen",
        "actual_seq_kvlen",
        "return_softmax_lse",
    ),
    _operator(
        operators.npu_prompt_flash_attention,
        adapted(_limits, block_table=None, key_scale=None, key_mode=None),
        *_LENGTHS,
    ),
    _operator(
        operators.npu_incre_flash_attention,
        adapted(_limits, sparse_mode=None, key_scale=None, key_mode=None),
        None,
        "actual_seq_lengths",
    ),
]
