from tests.ascend.worked import Worked, e4m3, half, int8, int32, int64, single

GROUPS = {"group_list": int64([1, 2]), "group_type": 0, "split_item": 2}
WEIGHT = [int8([3, 5], 2, 1, 1)]
WORKED = [  # The last row is in no group.
    Worked(
        "npu_grouped_matmul",
        {"x": [int8([[2], [2], [9]])], "weight": WEIGHT, "scale": [single([[0.5], [2]])], **GROUPS}
        | {"bias": [int32([[2], [0]])], "per_token_scale": [single([1, 3, 9])]},
        [int8([[4], [60], [0]])],
    ),
    Worked(
        "npu_grouped_matmul",
        {"x": [half([[1], [2], [9]])], "weight": WEIGHT, **GROUPS}
        | {"antiquant_scale": [half([[0.5], [2]])], "antiquant_offset": [half([[1], [-1]])]},
        [half([[2], [16], [0]])],
    ),
    Worked(
        "npu_grouped_matmul",
        {"x": [e4m3([[2], [2], [9]])], "weight": [e4m3([3, 5], 2, 1, 1)], **GROUPS}
        | {"scale": [single([0.5, 2])], "per_token_scale": [single([1, 3])]},
        [int8([[3], [60], [0]])],
    ),
]

EXPERT = {"x": int8([[1], [9]]), "group_list": int64([1]), "x_scale": single([4, 4])}
ONE_TO_FOUR, QUARTERS = int8([1, 2, 3, 4], 1, 1, 4), single([[0.25] * 4])
FROM_THE_LEFT = [int8([[40, 127], [0, 0]]), single([0.055483, 0])]
WORKED += [
    Worked(  # The weight is 0xF8654321.
        "npu_grouped_matmul",
        {
            "x": [half([[2]])],
            "weight": [int32([[[-127581407]]])],
            **GROUPS,
            "group_list": int64([1]),
        }
        | {
            "antiquant_scale": [half([0.5] * 8, 1, 1, 8)],
            "antiquant_offset": [half([1] * 8, 1, 1, 8)],
        },
        [half([[2, 3, 4, 5, 6, 7, -7, 0]])],
    ),
    Worked(
        "npu_grouped_matmul_swiglu_quant",
        {**EXPERT, "weight": ONE_TO_FOUR, "weight_scale": QUARTERS},
        [*FROM_THE_LEFT, single(0)],
    ),
    Worked(
        "npu_grouped_matmul_swiglu_quant_v2",
        {**EXPERT, "weight": [ONE_TO_FOUR], "weight_scale": [QUARTERS], "group_list_type": 1},
        FROM_THE_LEFT,
    ),
    Worked(
        "_npu_matmul_add_fp32",
        {"x": half([[1, 2]]), "weight": half([[3]]), "C": single([[1], [1]])},
        [single([[4], [7]])],
    ),
]
