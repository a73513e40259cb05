"""The family's rows of the table of example calls."""

from functools import partial

import numpy as np

from npujax._core.calls import TOKENS, Call, Size, uneven_lengths
from npujax._ops.kv_cache.merge import merge_attention
from npujax._ops.kv_cache.paged import paged_attention
from npujax._ops.kv_cache.pages import read_pages, write_pages


def calls(size: Size) -> list[Call]:
    row = size.heads, size.head_width
    pages = {"pages": (TOKENS, size.page_rows, *row)}
    page_table = np.array([[2, 0, 1], [9, 9, 9], [1, 0, 2]])  # The second sequence is empty.
    return [
        Call(
            write_pages,
            pages | {"rows": (TOKENS, *row)},
            per_token={"slots": lambda tokens: 2 * tokens - 1},
            updates=True,
        ),
        Call(
            read_pages,
            pages,
            options={"size": 8, "page_table": page_table},
            per_token={"lengths": uneven_lengths(3, most=8)},
        ),
        Call(
            merge_attention,
            {"outs": (2, TOKENS, size.width), "lses": (2, TOKENS)},
            in_float32=["lses"],
        ),
        *_attention_calls(size),
    ]


def _attention_calls(size: Size) -> list[Call]:
    pages, rows, heads, key_heads = size.outputs, size.page_rows, 2 * size.heads, 2 * size.key_heads
    cache = {
        "key_pages": (pages, rows, key_heads, size.head_width),
        "value_pages": (pages, rows, key_heads, size.value_width),
    }
    for_each_token = {"query": (TOKENS, heads, size.head_width)} | cache
    of_two_pages = {
        "page_table": lambda tokens: (tokens[:, None] + np.array([[2, 0]], np.int32)) % pages,
        "key_lengths": lambda tokens: 1 + (2 * tokens + 2) % (2 * rows),
    }
    # Four sequences, of which one is empty and one fills its table.
    long = {
        "page_table": np.arange(4 * pages).reshape(4, pages) * 7 % pages,
        "key_lengths": np.array([3, 0, 8, 5]) * pages * rows // 8,
    }
    prompts = long | {"is_causal": True}
    stored = np.arange(-125, 126, 10).astype(np.int8)
    in_int8 = {name: np.resize(stored, shape) for name, shape in cache.items()}
    scales = {"key_scale": (key_heads, size.head_width), "value_scale": (pages, rows, key_heads, 1)}
    attending = partial(Call, paged_attention, has_backward_forms=False)
    return [
        attending(
            for_each_token | {"sink": (heads,)},
            {"scale": 0.5},
            {"return_residual": True},
            per_token=of_two_pages,
        ),
        attending(
            {"query": (4, heads, size.head_width)} | cache,
            options=long,
            variant="paged_attention, long",
        ),
        attending(
            {"query": for_each_token["query"]} | scales,
            options=in_int8,
            per_token=of_two_pages,
            scales=dict.fromkeys(scales, 1 / 64),
            variant="paged_attention, int8",
        ),
        attending(
            for_each_token,
            options=prompts,
            per_token={"query_lengths": uneven_lengths(4)},
            variant="paged_attention, prompts",
        ),
    ]
