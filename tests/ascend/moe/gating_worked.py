import numpy as np

from tests.ascend.worked import Worked, half, int32, single

GATE = {"x": single(np.log([[1 / 3, 1, 3]])), "k": 2, "bias": single([1, 0, 0])}
WORKED = [
    Worked(
        "npu_moe_gating_top_k",
        GATE,
        [single([[0.07692, 0.69231]]), int32([[0, 2]]), single([[0, 0, 0]])],
    ),
    Worked(
        "npu_moe_gating_top_k",
        {**GATE, "norm_type": 1, "out_flag": True},
        [single([[0.25, 0.75]]), int32([[0, 2]]), single([[0.25, 0.5, 0.75]])],
    ),
    Worked(  # The first group has the best expert, and the second the best two.
        "npu_moe_gating_top_k",
        {"x": single(np.log([[4, 1, 3, 3]])), "k": 1, "group_count": 2, "group_select_mode": 1}
        | {"routed_scaling_factor": 11},
        [single([[3]]), int32([[2]]), single([[0] * 4])],
    ),
    Worked(
        "npu_moe_gating_top_k_softmax",
        {"x": half([0] * 12, 3, 4), "finished": np.array([False, True, False]), "k": 2},
        [half([0.25] * 6, 3, 2), int32([[0, 1], [4, 4], [0, 1]]), int32([[0, 3], [1, 4], [2, 5]])],
    ),
    Worked(
        "npu_moe_gating_top_k_softmax",
        {"x": half([0] * 4, 2, 1, 2), "k": 2},
        [half([0.5] * 4, 2, 1, 2), int32([0, 1] * 2, 2, 1, 2), int32([0, 2, 1, 3], 2, 1, 2)],
    ),
]
