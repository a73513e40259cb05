"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import npu, rand

LIKE_PYTORCH = {
    "rotary_mul": (
        torch_npu.npu_rotary_mul,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin,
        [(2, 3, 4), (1, 3, 4), (1, 3, 4)],
    ),
}
PADDED = {
    "rotary": lambda n: (
        "npu_rotary_mul",
        [rand(2, 3, n, 4), rand(2, 1, n, 4), rand(2, 1, n, 4)],
        {},
    ),
}
REFUSED = [
    ("dim must be 3 or 4", lambda: torch_npu.npu_rotary_mul(*[npu(2, 2)] * 3)),
    ("below 896", lambda: torch_npu.npu_rotary_mul(*[npu(1, 1, 896)] * 3)),
    (
        "The rotary_mode of npu_rotary_mul should be",
        lambda: torch_npu.npu_rotary_mul(*[npu(1, 1, 2)] * 3, "other"),
    ),
]
