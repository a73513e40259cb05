"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch.nn.functional as F
import torch_npu

from tests.stand_in.tensors import BF16, HALF, npu, rand

LIKE_PYTORCH = {
    "rms_norm": (
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, 0.1),
        lambda x, gamma: F.rms_norm(x, gamma.shape, gamma, 0.1),
        [(3, 2, 5), (2, 5)],
    ),
}
PADDED = {
    "rms_norm": lambda n: ("npu_rms_norm", [rand(2, n, 8), rand(8), 0], {}),
    "add_rms_norm": lambda n: (
        "npu_add_rms_norm",
        [t.detach() for t in (rand(n, 8), rand(n, 8), rand(8))],
        {},
    ),
    "rms_norm_backward": lambda n: (
        "npu_rms_norm_backward",
        [rand(n, 8), rand(n, 8), rand(8), rand(n, 1)],
        {},
    ),
}
REFUSED = [
    (
        "gamma dtype must be BFLOAT16 or FLOAT32",
        lambda: torch_npu.npu_rms_norm(npu(2, dtype=BF16), npu(2, dtype=HALF)),
    ),
    (
        "gamma dtype must be FLOAT16,",
        lambda: torch_npu.npu_add_rms_norm(*[npu(2, dtype=HALF)] * 2, npu(2)),
    ),
]
