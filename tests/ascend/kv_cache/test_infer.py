"""`npu_fused_infer_attention_score_v2` beside a loop over its sequences, in float64."""

import re

import numpy as np
import pytest

from npujax import compat, reference
from npujax._ascend.kv_cache import layouts
from tests.helpers import assert_near, normal, quick_and_slow
from tests.ops.kv_cache.test_paged import cache

HEADS, KEY_HEADS, WIDTH, VALUE_WIDTH, ROPE = 4, 2, 8, 6, 2
TRIANGLE = ~np.tri(2048, dtype=bool)
HIDDEN = np.random.default_rng(0).random((3, 9, 12)) < 0.3
BAND = {"pre_tokens": 2, "next_tokens": 1}
# Ascend's options, and for sequence `b` those of `attention`, with masks that are too large.
MODES = {
    "no mask": ({"sparse_mode": 3}, lambda b: {}),
    "sink": ({"learnable_sink": normal(9, HEADS)}, lambda b: {"sink": normal(9, HEADS)}),
    "0": (
        {"atten_mask": HIDDEN, **BAND},
        lambda b: {"mask": ~HIDDEN[b], "local_window_size": (2, 1)},
    ),
    "1": ({"atten_mask": HIDDEN[0], "sparse_mode": 1, **BAND}, lambda b: {"mask": ~HIDDEN[0]}),
    "2": ({"atten_mask": TRIANGLE[None], "sparse_mode": 2}, lambda b: {"is_causal": True}),
    "3": (
        {"atten_mask": TRIANGLE, "sparse_mode": 3},
        lambda b: {"is_causal": True, "align": "bottom_right"},
    ),
    "4": (
        {"atten_mask": TRIANGLE, "sparse_mode": 4, **BAND},
        lambda b: {"local_window_size": (2, 1), "align": "bottom_right"},
    ),
    "pse": (
        {"pse_shift": normal(8, (3, HEADS, 9, 12))},
        lambda b: {"bias": normal(8, (3, HEADS, 9, 12))[b]},
    ),
}


def laid_out(sequences, letters, size, fill=np.nan):
    """From a list of `[S, N, D]` arrays."""
    if "T" in letters:
        return np.einsum(f"TND->{letters}", np.concatenate(sequences))
    padding = [((0, size - len(array)), (0, 0), (0, 0)) for array in sequences]
    dense = np.stack(
        [np.pad(*p, constant_values=fill) for p in zip(sequences, padding, strict=True)]
    )
    return (
        dense.reshape(len(dense), size, -1)
        if "H" in letters
        else np.einsum(f"BSND->{letters}", dense)
    )


def check(layout, mode, cache_rank=None, has_ropes=False, query_lengths=(5, 0, 3)):
    letters, out_letters = layouts.of_input_and_output(layout)
    key_lengths, size = [11, 4, 2], max(query_lengths) + (max(query_lengths) > 1)
    *pages, table = cache(key_lengths, 4, KEY_HEADS, (WIDTH + ROPE, VALUE_WIDTH))
    ends = np.cumsum(key_lengths)
    keys, values = (
        np.split(reference.read_pages(p, table, key_lengths, size=ends[-1]).astype("f"), ends[:-1])
        for p in pages
    )
    queries = [normal(b, (length, HEADS, WIDTH + ROPE)) for b, length in enumerate(query_lengths)]
    ours, exact_options = MODES[mode]

    def of_keys(sequences, pages, part):
        if cache_rank is None:
            return laid_out([array[..., part] for array in sequences], letters, 13)
        own = pages[..., part]
        return own.reshape(*own.shape[:2], -1) if cache_rank == 3 else own.swapaxes(1, 2)

    main, rope = (slice(WIDTH), slice(WIDTH, None)) if has_ropes else (slice(None), None)
    arguments = {
        "query": laid_out([query[..., main] for query in queries], letters, size),
        "key": of_keys(keys, pages[0], main),
        "value": of_keys(values, pages[1], slice(None)),
        "block_table": None if cache_rank is None else table,
        "actual_seq_qlen": np.cumsum(query_lengths) if "T" in letters else [*query_lengths, 99],
        "actual_seq_kvlen": ends if "T" in letters and not cache_rank else key_lengths,
    }
    if has_ropes:
        arguments["query_rope"] = laid_out([query[..., rope] for query in queries], letters, size)
        arguments["key_rope"] = of_keys(keys, pages[0], rope)
    got = compat.npu_fused_infer_attention_score_v2(
        **arguments,
        **ours,
        input_layout=layout,
        num_query_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        softmax_scale=0.4,
        return_softmax_lse=True,
    )

    outs, lses = [], []
    for b, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        options = exact_options(b)
        if size == 1 and "T" not in letters and not has_ropes:
            options = {name: options[name] for name in options.keys() & {"mask", "bias", "sink"}}
        for name in options.keys() & {"mask", "bias"}:
            options[name] = options[name][..., : len(query), : len(key)]
        out, lse = reference.attention(
            query, key, value, scale=0.4, return_residual=True, **options
        )
        outs.append(out)
        lses.append(np.where(lse == -np.inf, np.inf, lse)[..., None])
    lse = laid_out(lses, "TND" if "T" in letters else "BNSD", size, np.inf)
    assert_near(got, (laid_out(outs, out_letters, size, 0), lse), 8)


@pytest.mark.parametrize("layout", quick_and_slow(layouts.NAMES, "BSH_NBSD", "NTD_TND"))
def test_each_layout(layout):
    check(layout, "3")


PLACES = [("BNSD", None), ("TND", None), ("TND", 3), ("BSH", 4)]
MODES_AND_PLACES = [(mode, *place) for mode in MODES for place in PLACES]


@pytest.mark.parametrize(
    ("mode", "layout", "cache_rank"),
    quick_and_slow(MODES_AND_PLACES, ("0", "BSH", 4), ("4", "TND", 3)),
)
def test_each_mode(mode, layout, cache_rank):
    check(layout, mode, cache_rank)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "cache_rank"), [*PLACES, ("BSND", 3)])
@pytest.mark.parametrize(
    ("has_ropes", "query_lengths"), [(True, (5, 0, 3)), (True, (1, 1, 1)), (False, (1, 1, 1))]
)
def test_ropes_and_one_query_whose_band_is_ignored_without_them(
    layout, cache_rank, has_ropes, query_lengths
):
    check(layout, "2", cache_rank, has_ropes, query_lengths)


def test_a_batch_of_queries_of_their_own_lengths_on_a_cache():
    check("BSND", "3", 3)


def test_a_mask_with_a_row_for_each_sequence_of_one_query():
    values = np.array([[[1], [2]], [[3], [4]]], np.float32)
    hidden = np.array([[True, False], [False, True]])
    got = compat.npu_incre_flash_attention(0 * values[:, :1], values, values, atten_mask=hidden)
    np.testing.assert_array_equal(got.ravel(), [2, 3])


ONES = np.ones((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"actual_seq_lengths_kv": [4]}, ValueError, "actual_seq_lengths_kv gives a length of 4"),
        ({"actual_seq_lengths": [-1]}, ValueError, "actual_seq_lengths must not be negative"),
        ({"atten_mask": TRIANGLE[:3, :2]}, ValueError, "atten_mask must cover a sequence's 3 keys"),
        ({"atten_mask": TRIANGLE[:3, :3], "sparse_mode": 3}, ValueError, "(2048, 2048)"),
        ({"block_table": [[0], [1]]}, ValueError, "block_table needs actual_seq_lengths_kv"),
        ({"block_table": [[0], [2]], "actual_seq_lengths_kv": [1]}, IndexError, "holds 2"),
        ({"input_layout": "TND", "num_heads": 3}, ValueError, "needs actual_seq_lengths and"),
        ({"num_heads": 2, "key": ONES[..., :2]}, ValueError, "key must have shape"),
        ({"input_layout": "NSD"}, NotImplementedError, "NSD"),
        ({"antiquant_mode": 2}, NotImplementedError, "antiquant_mode=2"),
    ],
)
def test_what_is_refused(changes, error, message):
    with pytest.raises(error, match=re.escape(message)):
        compat.npu_fused_infer_attention_score(
            **dict.fromkeys(["query", "key", "value"], ONES) | changes
        )
