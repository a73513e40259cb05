import numpy as np

from tests.ascend.worked import Worked, bfloat, half, int8, int32, int64, single

NO_LSE = single([])
VALUES = half([1, 2, 4], 1, 3, 1)
ONE_QUERY = {"query": half([[[0]]]), "key": VALUES, "value": VALUES}
THREE_QUERIES = ONE_QUERY | {"query": half([0] * 3, 1, 3, 1)}
TRIANGLE = ~np.tri(2048, dtype=bool)
SLOTS = half(range(48), 3, 16, 1)
PAGED = {"key": SLOTS, "value": SLOTS, "block_size": 16, "block_table": int32([[2, 0], [1, 9]])}


def packed(spell, **others):
    values, zeros = spell([1, 2, 4], 3, 1, 1), spell([0] * 3, 3, 1, 1)
    arrays = {"query": zeros, "key": values, "value": values, "out": zeros.copy()}
    counts = {"seq_len": int32([2, 1]), "scale_value": 0.5, "num_heads": 1, "num_kv_heads": 1}
    return arrays | counts | others


PARTS = {"lse": [single([0]), single(np.log([3]))], "local_out": [half([[1]]), half([[5]])]}

SMALL_CACHE = half(range(6), 3, 2, 1, 1)
NEW = {"key": half([7, 8], 2, 1, 1), "value": half([5, 6, 1, 2], 2, 1, 2)}
CACHES = {"key_cache": half([0] * 4, 2, 2, 1, 1), "value_cache": half([0] * 8, 2, 2, 1, 2)}
WRITTEN = [half([0, 0, 7, 0], 2, 2, 1, 1), half([0, 0, 0, 0, 5, 6, 0, 0], 2, 2, 1, 2)]

ROW = half(range(1, 33), 1, 4, 8)
NO_TILES, TILES = np.zeros((2, 2, 2, 3, 16), np.float16)
TILES[1, :, 2] = ROW.reshape(2, 16)

GATHER = {"key_cache": SMALL_CACHE, "value_cache": -SMALL_CACHE, "block_tables": int32([[2, 0, 1]])}
GATHER |= {"key": half([9] * 3, 3, 1, 1), "value": half([9] * 3, 3, 1, 1)}
SCATTER = {"self": half([0] * 8, 2, 2, 2), "indices": int64([[1, 0], [-1, 1], [0, 1]])}
SCATTER["updates"] = half(range(1, 7), 3, 2)
SCATTERED = [half([0, 0, 5, 6, 1, 2, 0, 0], 2, 2, 2)]


WORKED = [
    Worked(
        "npu_fused_infer_attention_score",
        {**ONE_QUERY, "pse_shift": half([[[[0, 0, 2]]]]), "scale": 0.5},
        [half([[[3.46747]]]), NO_LSE],
    ),
    Worked(  # The queries' lengths are cumulative, and those of a cache's keys plain.
        "npu_fused_infer_attention_score",
        {"query": half([0] * 3, 3, 1, 1), **PAGED, "input_layout": "TND", "atten_mask": TRIANGLE}
        | {"actual_seq_lengths": [1, 3], "actual_seq_lengths_kv": [3, 2], "sparse_mode": 3},
        [half([33, 16, 16.5], 3, 1, 1), NO_LSE],
    ),
    Worked(
        "npu_fused_infer_attention_score",
        {**THREE_QUERIES, "atten_mask": np.tri(3, dtype=bool), "softmax_lse_flag": True},
        [half([3, 4, 0], 1, 3, 1), single([np.log(2), 0, np.inf], 1, 1, 3, 1)],
    ),
    Worked(
        "npu_fused_infer_attention_score_v2",
        {**ONE_QUERY, "learnable_sink": half([0]), "return_softmax_lse": True},
        [half([[[7 / 4]]]), single([np.log(4)], 1, 1, 1, 1)],
    ),
    Worked(  # A mask that hides nothing makes it causal.
        "npu_prompt_flash_attention",
        {**THREE_QUERIES, "atten_mask": np.zeros((3, 3), np.int8)},
        [half([1, 1.5, 7 / 3], 1, 3, 1)],
    ),
    Worked(  # Unlike the others, it keeps its window for a single query.
        "npu_prompt_flash_attention",
        {**ONE_QUERY, "atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tokens": 1},
        [half([[[3]]])],
    ),
    Worked(  # For a single query they do not check the mode or the queries' lengths.
        "npu_fused_infer_attention_score",
        {**ONE_QUERY, "actual_seq_lengths": [9], "sparse_mode": 9},
        [half([[[7 / 3]]]), NO_LSE],
    ),
    Worked("npu_prompt_flash_attention", THREE_QUERIES, [half([7 / 3] * 3, 1, 3, 1)]),
    Worked(
        "npu_incre_flash_attention",
        {"query": half([0, 0], 2, 1, 1), **PAGED, "actual_seq_lengths": [17, 2]},
        [half([sum(range(32, 48)) / 17, 16.5], 2, 1, 1)],
    ),
    Worked(
        "_npu_paged_attention",
        {"query": half([0, 0], 1, 2, 1), "out": half([9, 9], 1, 2, 1), "scale_value": 1.0}
        | dict.fromkeys(["key_cache", "value_cache"], half(range(6), 3, 2, 1, 1))
        | {"block_table": int32([[2, 0]]), "context_lens": int32([3])}
        | {"num_kv_heads": 1, "num_heads": 2},
        [half([3, 3], 1, 2, 1)],
    ),
    Worked(
        "_npu_flash_attention",
        packed(half, mask=half([[0, -np.inf], [0, np.log(3)]])),
        [half([1, 1.75, 4], 3, 1, 1)],
    ),
    Worked(
        "_npu_flash_attention",
        packed(bfloat, mask=bfloat([[0, 1], [0, 0]])),
        [bfloat([1, 1.5, 4], 3, 1, 1)],
    ),
    Worked("_npu_flash_attention_unpad", packed(half), [half([1.5, 1.5, 4], 3, 1, 1)]),
    Worked("npu_attention_update", {**PARTS, "update_type": 1}, [half([[4]]), single([1.38629])]),
    Worked(
        "npu_attention_update",
        {**PARTS, "lse": [single([0]), single([np.inf])], "update_type": 0},
        [half([[1]])],
    ),
    Worked("_npu_reshape_and_cache", {**NEW, **CACHES, "slot_indices": int32([2, -1])}, WRITTEN),
    Worked(
        "npu_scatter_pa_kv_cache",
        {**NEW, **CACHES, "slot_mapping": int64([2, -1]), "cache_mode": "Norm"},
        WRITTEN,
    ),
    Worked(
        "npu_scatter_pa_kv_cache",
        {"key": ROW, "value": -ROW, "key_cache": NO_TILES, "value_cache": NO_TILES.copy()}
        | {"slot_mapping": int32([5])},
        [TILES, -TILES],
    ),
    Worked(
        "npu_gather_pa_kv_cache",
        {**GATHER, "seq_lens": int32([2]), "seq_offset": int32([3])},
        [half([0, 1, 0], 3, 1, 1), half([0, -1, 0], 3, 1, 1)],
    ),
    Worked(
        "npu_gather_pa_kv_cache",
        {**GATHER, "seq_lens": int32([0, 3]), "is_seq_lens_cumsum": True},
        [half([4, 5, 0], 3, 1, 1), half([-4, -5, 0], 3, 1, 1)],
    ),
    Worked("npu_scatter_nd_update_", SCATTER, SCATTERED),
    Worked("npu_scatter_nd_update", SCATTER, SCATTERED),
]

QUANTIZED = {"query": half([[[1]]]), "key": int8([0, 2], 1, 2, 1), "value": int8([2, 6], 1, 2, 1)}
HALVED, RESULT = half([0.5]), half([[[2.96212]]])
# Only the first of the eight values that an int32 packs is not zero.
IN_FOUR_BITS = {"query": half([1] + [0] * 7, 1, 1, 8)}
IN_FOUR_BITS |= {name: int32(QUANTIZED[name]) for name in ("key", "value")}
LOAD = {"key_cache": SMALL_CACHE, "value_cache": -SMALL_CACHE, "block_table": int32([[2, 0, 1]])}
WORKED += [
    Worked(
        "npu_fused_infer_attention_score",
        {**QUANTIZED, "key_antiquant_scale": HALVED, "value_antiquant_scale": HALVED}
        | {"key_antiquant_offset": half([1]), "value_antiquant_offset": half([1])},
        [RESULT, NO_LSE],
    ),
    Worked(
        "npu_fused_infer_attention_score_v2",
        {**QUANTIZED, "dequant_scale_key": HALVED, "dequant_offset_key": half([0])}
        | {"dequant_scale_value": single([[0.5, 0.25]]), "dequant_offset_value": single([[1, 8]])}
        | {"value_quant_mode": 1},
        [RESULT, NO_LSE],
    ),
    Worked(
        "npu_incre_flash_attention",
        {
            **IN_FOUR_BITS,
            "antiquant_scale": half([[0.5], [0.5]]),
            "antiquant_offset": half([[0], [1]]),
        },
        [half([2.96212] + [0.5] * 7, 1, 1, 8)],
    ),
    Worked(
        "npu_scatter_pa_kv_cache",
        {"key": ROW.reshape(1, 1, 32), "value": -ROW.reshape(1, 1, 32), "slot_mapping": int32([5])}
        | {"key_cache": NO_TILES[:, None], "value_cache": NO_TILES[:, None].copy()},
        [TILES[:, None], -TILES[:, None]],
    ),
    Worked(
        "_npu_paged_attention_mla",
        {
            "query": half([[[0, 1]]]),
            "key_cache": half([1, 0, 3, 1], 1, 2, 1, 2),
            "out": half([[[9]]]),
        }
        | {"num_kv_heads": 1, "num_heads": 1, "scale_value": 1.0, "mla_vheadsize": 1}
        | {"block_table": int32([[0]]), "context_lens": int32([2])},
        [half([[[2.46212]]])],
    ),
    Worked(
        "npu_paged_cache_load",
        {**LOAD, "context_lens": int32([2]), "seq_starts": int32([3])}
        | {"key": half([9] * 3, 3, 1, 1), "value": half([9] * 3, 3, 1, 1)},
        [half([0, 1, 0], 3, 1, 1), half([0, -1, 0], 3, 1, 1)],
    ),
]
