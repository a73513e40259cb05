"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

LIKE_PYTORCH = {
    "confusion_transpose": (
        lambda x: torch_npu.npu_confusion_transpose(x, [2, 0, 1], [4, 3, 2], False),
        lambda x: x.reshape(4, 3, 2).permute(2, 0, 1),
        [(6, 4)],
    ),
}
