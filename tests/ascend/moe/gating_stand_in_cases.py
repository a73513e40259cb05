"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import npu, rand

LIKE_PYTORCH = {
    "gating": (
        lambda x: torch_npu.npu_moe_gating_top_k(x, 2, out_flag=True),
        lambda x: x.softmax(-1).topk(2).values,
        [(3, 5)],
    ),
}
PADDED = {"gating": lambda n: ("npu_moe_gating_top_k", [rand(n, 8), 2], {"out_flag": True})}
REFUSED = [("E must be at most 2048", lambda: torch_npu.npu_moe_gating_top_k(npu(1, 2049), 1))]
OUT_OF_SCOPE = [("renorm=1", lambda: torch_npu.npu_moe_gating_top_k(npu(1, 2), 1, renorm=1))]
