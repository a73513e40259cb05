"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import flags, npu, rand

HIDDEN = torch.arange(32) % 3 == 0


LIKE_PYTORCH = {
    "softmax": (
        lambda x: torch_npu.npu_scaled_masked_softmax(x, HIDDEN.npu(), 2),
        lambda x: (2 * x).masked_fill(HIDDEN, -10000).softmax(-1),
        [(1, 1, 2, 32)],
    ),
}
PADDED = {
    "softmax": lambda n: (
        "npu_scaled_masked_softmax",
        [rand(2, 2, n, n + 32), flags(n, 1).expand(n, n + 32), -2],
        {},
    ),
    "causal softmax": lambda n: (
        "npu_scaled_masked_softmax",
        [rand(1, 2, n + 32, n + 32) - 1e4, flags(1), 1, True],
        {},
    ),
}
REFUSED = [
    ("32 to 4096", lambda: torch_npu.npu_scaled_masked_softmax(npu(1, 1, 1, 31), HIDDEN[1:].npu())),
]
