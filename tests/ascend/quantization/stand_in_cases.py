"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import HALF, ids, npu


def int8(*shape):
    return (ids(256, *shape) - 128).char()


PADDED = {
    "dynamic_quant": lambda n: ("npu_dynamic_quant", [npu(2, n, 8, dtype=HALF)], {}),
    "quant_matmul": lambda n: (
        "npu_quant_matmul",
        [int8(n, 8), int8(8, 3), npu(3) / 256],
        {"pertoken_scale": npu(n)},
    ),
    "weight_quant_batchmatmul": lambda n: (
        "npu_weight_quant_batchmatmul",
        [npu(n, 8, dtype=HALF), int8(8, 3), npu(3, dtype=HALF)],
        {},
    ),
}
REFUSED = [
    ("input dtype", lambda: torch_npu.npu_dynamic_quant(npu(2, 2))),
    (
        "group_index must end with the 4 rows",
        lambda: torch_npu.npu_grouped_dynamic_mx_quant(npu(4, 2, dtype=HALF), ids(1, 1).int()),
    ),
]
OUT_OF_SCOPE = [
    ("int4", lambda: torch_npu.npu_dynamic_quant(npu(2, 2, dtype=HALF), dst_type=torch_npu.int4)),
]
