import numpy as np

from tests.ascend.worked import Worked, half, int8, int32, int64, single

ROUTING = {"x": half([[10], [20], [30]]), "expert_idx": int32([[2, 0], [1, 2], [0, 1]])}
ROUTING |= {"expert_num": 3, "active_expert_range": [1, 3], "expert_tokens_num_flag": True}
ROWS, POSITIONS = half([20, 30, 10, 20, 0, 0], 6, 1), int32([2, -1, 0, 3, -1, 1])

GATE = {"x": single(np.log([[1 / 3, 1, 3]])), "k": 2, "bias": single([1, 0, 0])}


WORKED = [
    Worked("npu_moe_init_routing_v2", ROUTING, [ROWS, POSITIONS, int64([2, 4]), single([0] * 6)]),
    Worked(
        "npu_moe_init_routing_v2",
        {**ROUTING, "row_idx_type": 1, "expert_tokens_num_type": 1, "scale": single([1, 2, 3])},
        [ROWS, int32([2, 5, 0, 3, 0, 0]), int64([2, 2]), single([2, 3, 1, 2, 0, 0])],
    ),
    Worked(
        "npu_moe_init_routing_v2",
        {**ROUTING, "quant_mode": 1, "scale": single([[127], [-254]]), "active_num": 5}
        | {"expert_tokens_num_flag": False},
        [
            int8([127, 127, -127, -127, 0], 5, 1),
            POSITIONS,
            int64([0, 0]),
            single([20, 30, 20, 40, 0]),
        ],
    ),
    Worked(
        "npu_moe_token_unpermute",
        {"permuted_tokens": ROWS, "sorted_indices": POSITIONS, "probs": half([1] * 6, 3, 2)},
        [half([[10], [40], [30]])],
    ),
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

WORKED.append(
    Worked(
        "npu_moe_gating_top_k",
        {"x": single(np.log([[1 / 3, 1, 3]])), "k": 2, "bias": single([1, 0, 0]), "renorm": 1},
        [single([[0.1, 0.9]]), int32([[0, 2]]), single([[0, 0, 0]])],
    )
)
