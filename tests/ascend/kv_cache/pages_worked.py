import numpy as np

from tests.ascend.worked import Worked, half, int32, int64

SLOTS = half(range(6), 3, 2, 1, 1)
NEW = {"key": half([7, 8], 2, 1, 1), "value": half([5, 6, 1, 2], 2, 1, 2)}
CACHES = {"key_cache": half([0] * 4, 2, 2, 1, 1), "value_cache": half([0] * 8, 2, 2, 1, 2)}
WRITTEN = [half([0, 0, 7, 0], 2, 2, 1, 1), half([0, 0, 0, 0, 5, 6, 0, 0], 2, 2, 1, 2)]

ROW = half(range(1, 33), 1, 4, 8)
NO_TILES, TILES = np.zeros((2, 2, 2, 3, 16), np.float16)
TILES[1, :, 2] = ROW.reshape(2, 16)

GATHER = {"key_cache": SLOTS, "value_cache": -SLOTS, "block_tables": int32([[2, 0, 1]])}
GATHER |= {"key": half([9] * 3, 3, 1, 1), "value": half([9] * 3, 3, 1, 1)}
SCATTER = {"self": half([0] * 8, 2, 2, 2), "indices": int64([[1, 0], [-1, 1], [0, 1]])}
SCATTER["updates"] = half(range(1, 7), 3, 2)
SCATTERED = [half([0, 0, 5, 6, 1, 2, 0, 0], 2, 2, 2)]
WORKED = [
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
