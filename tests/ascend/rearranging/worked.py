import numpy as np

from tests.ascend.worked import Worked, half, int32, single, uint8

SIX = {"self": int32(range(6), 2, 3), "perm": [1, 0]}
X, WEIGHT = single(range(12), 3, 2, 2), single(range(16), 2, 2, 4)
WORKED = [
    Worked(
        "npu_confusion_transpose",
        {**SIX, "shape": [6], "transpose_first": True},
        [int32([0, 3, 1, 4, 2, 5])],
    ),
    Worked(
        "npu_confusion_transpose",
        {**SIX, "shape": [3, 2], "transpose_first": False},
        [int32([[0, 2, 4], [1, 3, 5]])],
    ),
    Worked(
        "npu_confusion_transpose",
        {**SIX, "perm": [0, 1], "shape": [2, 3], "transpose_first": True},
        [SIX["self"]],
    ),
    Worked(
        "npu_transpose_batchmatmul",
        {"input": X, "weight": WEIGHT, "perm_x1": [1, 0, 2], "perm_y": [1, 0, 2]},
        [np.einsum("mbk,bkn->mbn", X, WEIGHT)],
    ),
    Worked("npu_sign_bits_pack", {"self": half([1, -1, 0, -2, 3]), "size": 1}, [uint8([[21]])]),
    Worked(
        "npu_sign_bits_unpack",
        {"input": uint8([21]), "size": 2, "dtype": np.float16},
        [half([[1, -1, 1, -1], [1, -1, -1, -1]])],
    ),
]
