import numpy as np

from tests.ascend.worked import Worked, half, int32, single

KEYS = half([1, 3, 2], 1, 3, 1, 1)
INDEXER = {"query": half([1, 1], 1, 2, 1, 1), "key": KEYS, "weights": half([1, 1], 1, 2, 1)}
INDICES = int32([1, 0, -1, 1, 2, 0], 1, 2, 1, 3)
WORKED = [
    Worked(
        "npu_lightning_indexer",
        {**INDEXER, "sparse_count": 3, "return_value": True},
        [INDICES, half([3, 1, -np.inf, 3, 2, 1], 1, 2, 1, 3)],
        fits_a_card=False,
    ),
    Worked(
        "npu_lightning_indexer",
        {**INDEXER, "sparse_count": 2, "sparse_mode": 0},
        [int32([1, 2, 1, 2], 1, 2, 1, 2), half([])],
        fits_a_card=False,
    ),
    Worked(  # The first query may not see key 2, and the second's list ends at its -1.
        "npu_sparse_flash_attention",
        {"query": half([0, 0], 1, 2, 1, 1), "key": KEYS, "value": 2 * KEYS, "scale_value": 1.0}
        | {"sparse_indices": int32([2, 1, 0, 2, -1, 0], 1, 2, 1, 3), "attention_mode": 2}
        | {"return_softmax_lse": True},
        [half([4, 4], 1, 2, 1, 1), single([0, 0], 1, 1, 2, 1), single([2, 1], 1, 1, 2, 1)],
        fits_a_card=False,
    ),
]
