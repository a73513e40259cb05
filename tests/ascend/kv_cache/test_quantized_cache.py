"""Attention on int8 and 4-bit caches, beside a loop over the sequences in float64."""

import re

import jax
import numpy as np
import pytest

from npujax import compat, reference
from tests.ascend.kv_cache.test_infer import TRIANGLE, laid_out
from tests.ascend.quantization.test_four_bits import packed
from tests.helpers import assert_near, f64, normal, quick_and_slow

HEADS, KEY_HEADS, WIDTH, PAGE, TILE = 4, 2, 16, 4, 8
LENGTHS, TABLE = [11, 2], np.array([[3, 0, 4], [1, 9, -1]], np.int32)
HIDDEN = np.random.default_rng(0).random((2, 12)) < 0.3
# From `[P, page, K, D]`. Without a table the "pages" are the sequences.
ARRANGED = {
    "BSH": lambda pages: pages.reshape(*pages.shape[:2], -1),
    "BNSD": lambda pages: pages.swapaxes(1, 2),
    "tiles": lambda pages: pages.reshape(*pages.shape[:3], -1, TILE).transpose(0, 2, 3, 1, 4),
}


def side(seed, mode, most):
    """The pages, Ascend's scale and offset, and the values that each sequence then has."""
    pages = np.random.default_rng(seed).integers(-most - 1, most + 1, (5, PAGE, KEY_HEADS, WIDTH))
    shape = (KEY_HEADS, 1, WIDTH) if mode == 0 else (1, 2, 11)
    scale, offset = normal(seed, shape, scale=1 / most), normal(seed + 1, shape)
    sequences = []
    for b, length in enumerate(LENGTHS):
        stored = reference.read_pages(pages, TABLE[b : b + 1], [length], size=length)
        own = [f64(a[:, 0] if mode == 0 else a[0, b, :length, None, None]) for a in (scale, offset)]
        sequences.append((stored + own[1]) * own[0])
    if mode == 1:
        scale[0, 1, LENGTHS[1] :] = np.nan
    return pages, scale, offset, sequences


CASES = [  # The cache's layout, its bits, the two modes, whether it has a table, and the rest.
    ("tiles", 8, (0, 0), True, "plain"),
    ("BSH", 8, (0, 0), True, "causal"),
    ("BSH", 8, (1, 1), True, "causal"),
    ("BNSD", 4, (0, 1), True, "plain"),
    ("tiles", 8, (1, 1), True, "masked"),
    ("BSH", 4, (0, 0), False, "plain"),
    ("BNSD", 4, (0, 0), False, "masked"),
    ("BNSD", 8, (1, 1), False, "plain"),
]


@pytest.mark.parametrize(
    ("layout", "bits", "modes", "has_table", "kind"), quick_and_slow(CASES, CASES[0], CASES[6])
)
def test_it_is_attention_on_the_values_that_are_stood_for(layout, bits, modes, has_table, kind):
    arguments, exact = {"block_table": TABLE if has_table else None}, []
    for seed, (name, mode) in enumerate(zip(["key", "value"], modes, strict=True)):
        pages, scale, offset, sequences = side(2 * seed, mode, 2 ** (bits - 1) - 1)
        if not has_table:
            pages = pages[TABLE % 5].reshape(2, -1, KEY_HEADS, WIDTH)
        arguments[name] = ARRANGED[layout](packed(pages) if bits == 4 else pages.astype(np.int8))
        arguments |= {f"{name}_antiquant_scale": scale, f"{name}_antiquant_offset": offset}
        arguments[f"{name}_antiquant_mode"] = mode
        exact.append(sequences)

    letters = "TND" if kind == "causal" else "BSH" if layout == "BSH" else "BNSD"
    counts = [3, 2] if kind == "causal" else [1, 1]
    queries = [normal(b, (count, HEADS, WIDTH)) for b, count in enumerate(counts)]
    if kind == "causal":
        arguments |= {"atten_mask": TRIANGLE, "sparse_mode": 3, "actual_seq_lengths": [3, 5]}
    if kind == "masked":
        arguments["atten_mask"] = HIDDEN
    got, _ = compat.npu_fused_infer_attention_score(
        laid_out(queries, letters, 1),
        **arguments,
        actual_seq_lengths_kv=LENGTHS,
        input_layout=letters,
        num_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        scale=0.4,
    )

    expected = []
    for b, arrays in enumerate(zip(queries, *exact, strict=True)):
        mask = ~HIDDEN[b : b + 1, : LENGTHS[b]] if kind == "masked" else None
        options = {"scale": 0.4, "is_causal": True, "align": "bottom_right"}
        expected.append(reference.attention(*arrays, mask=mask, **options))
    assert_near(got, laid_out(expected, letters, 1), 16)


def on_tiles(cache, table, lengths):
    query, scale = np.ones((2, 2, 1, 64), np.float16), np.ones((2, 1, 64), np.float16)
    return compat.npu_fused_infer_attention_score(
        query,
        cache,
        cache,
        block_table=table,
        actual_seq_lengths_kv=lengths,
        key_antiquant_scale=scale,
        value_antiquant_scale=scale,
        input_layout="BNSD",
        num_heads=2,
    )[0]


def test_only_the_pages_in_use_are_copied_from_a_tiled_cache():
    cache, table = (
        jax.ShapeDtypeStruct((4096, 2, 2, 64, 32), np.int8),
        np.zeros((2, 2048), np.int32),
    )
    compiled = jax.jit(lambda *a: on_tiles(*a, [200, 9])).lower(cache, table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.size / 16


@pytest.mark.slow
def test_a_traced_page_that_the_cache_lacks_spoils_its_own_sequence():
    cache, table = np.ones((3, 2, 2, 16, 32), np.int8), np.array([[0, 7], [1, 7]])
    out = jax.jit(on_tiles)(cache, table, np.array([17, 16]))
    assert np.isnan(out[0]).all() and (out[1] == 1).all()


ONE = np.ones(1, np.float32)
SCALES = {"key_antiquant_scale": ONE, "value_antiquant_scale": ONE}
BY_TOKEN = {"key_antiquant_mode": 1, "value_antiquant_mode": 1}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({}, TypeError, "a key of int8 is quantized, and needs key_antiquant_scale"),
        ({"key_antiquant_scale": ONE}, ValueError, "must both be given, or neither"),
        (SCALES | {"key_antiquant_mode": 1}, ValueError, "value_antiquant_mode must be 1 too"),
        (SCALES | {"value_antiquant_mode": 4}, NotImplementedError, "value_antiquant_mode=4"),
        (SCALES | {"key_antiquant_scale": np.ones(3)}, ValueError, "[K, D] = [1, 4] channels"),
        (dict.fromkeys(SCALES, np.ones((1, 2))) | BY_TOKEN, ValueError, "a sequence's 3 keys"),
        (SCALES | {"query": np.ones((1, 1, 4), np.int8)}, NotImplementedError, "a query of int8"),
        (SCALES | {"key": np.ones((1, 3, 4))}, TypeError, "needs a key of int8 or int32"),
    ],
)
def test_what_is_refused(changes, error, message):
    stored = np.ones((1, 3, 4), np.int8)
    arguments = {"query": np.ones((1, 1, 4), np.float32), "key": stored, "value": stored}
    with pytest.raises(error, match=re.escape(message)):
        compat.npu_fused_infer_attention_score(**arguments | changes)
