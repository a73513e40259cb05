"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import HALF, npu, rand

PADDED = {
    "sinkhorn": lambda n: (
        "npu_mhc_sinkhorn",
        [rand(2, n, 4, 4)],
        {"eps": 1e-6 * n, "out_flag": 1},
    ),
}
REFUSED = [
    ("x dtype must be FLOAT32", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 4, 4, dtype=HALF))),
    ("x dim must be 3 or 4", lambda: torch_npu.npu_mhc_sinkhorn(npu(4, 4))),
    ("n must be 4, 6 or 8", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 5, 5))),
    ("from 1 to 100", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 4, 4), num_iters=101)),
]
