"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import half

LIKE_PYTORCH = {
    "confusion_transpose": (
        lambda x: torch_npu.npu_confusion_transpose(x, [2, 0, 1], [4, 3, 2], False),
        lambda x: x.reshape(4, 3, 2).permute(2, 0, 1),
        [(6, 4)],
    ),
}
PADDED = {
    "batch product": lambda n: ("npu_transpose_batchmatmul", [half(2, n, 3), half(2, 3, 5)], {}),
    "batch product, with its rows first": lambda n: (
        "npu_transpose_batchmatmul",
        [half(n, 2, 3), half(2, 3, 5)],
        {"perm_x1": [1, 0, 2]},
    ),
}
