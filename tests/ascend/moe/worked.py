from tests.ascend.worked import Worked, half, int8, int32, int64, single

ROUTING = {"x": half([[10], [20], [30]]), "expert_idx": int32([[2, 0], [1, 2], [0, 1]])}
ROUTING |= {"expert_num": 3, "active_expert_range": [1, 3], "expert_tokens_num_flag": True}
ROWS, POSITIONS = half([20, 30, 10, 20, 0, 0], 6, 1), int32([2, -1, 0, 3, -1, 1])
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
]
