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
