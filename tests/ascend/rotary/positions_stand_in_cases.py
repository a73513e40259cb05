"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import HALF, ids, npu


def mrope(positions, **options):
    tokens = positions.shape[-1]
    return "npu_mrope", [positions, npu(tokens, 16), npu(tokens, 8), npu(5, 6), 8], options


PADDED = {
    "mrope": lambda n: mrope(ids(5, n)),
    "mrope in sections": lambda n: mrope(ids(5, 3, n), mrope_section=[1, 1, 1]),
}
REFUSED = [
    ("D must be 64", lambda: torch_npu.npu_interleave_rope(*[npu(1, 1, 1, 4, dtype=HALF)] * 3)),
    ("x dtype", lambda: torch_npu.npu_interleave_rope(*[npu(1, 1, 1, 64)] * 3)),
    ("rotary_mode", lambda: torch_npu.npu_mrope(*mrope(ids(5, 2))[1], rotary_mode="interleaved")),
]
