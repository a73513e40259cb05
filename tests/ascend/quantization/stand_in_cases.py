"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import HALF, ids, npu


def int8(*shape):
    return (ids(256, *shape) - 128).char()


def summands(rows):
    return [npu(rows, 8, dtype=HALF), npu(rows, 8, dtype=HALF, seed=1), npu(8, dtype=HALF)]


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
    "add_rms_norm_quant": lambda n: (
        "npu_add_rms_norm_quant",
        [*summands(n), npu(8).abs() / 9, None],
        {},
    ),
    "add_rms_norm_dynamic_quant": lambda n: ("npu_add_rms_norm_dynamic_quant", summands(n), {}),
    "swiglu_quant": lambda n: (
        "npu_swiglu_quant",
        [npu(n, 8)],
        {"smooth_scales": npu(2, 4), "group_index": torch.tensor([2, n - 1]).int().npu()}
        | {"quant_mode": 1},
    ),
    "dequant_swiglu_quant": lambda n: (
        "npu_dequant_swiglu_quant",
        [int8(n, 8).int()],
        {"weight_scale": npu(1, 8) / 9, "activation_scale": npu(n), "quant_mode": 1},
    ),
    "grouped_matmul_swiglu_quant": lambda n: (
        "npu_grouped_matmul_swiglu_quant",
        [int8(n, 8), int8(2, 8, 4), torch.tensor([2, n]).npu(), npu(2, 4) / 99, npu(n) / 99],
        {},
    ),
    "grouped_matmul_swiglu_quant_v2": lambda n: (
        "npu_grouped_matmul_swiglu_quant_v2",
        [int8(n, 8), [int8(2, 8, 4)], [npu(2, 4) / 99], npu(n) / 99, torch.tensor([2, n]).npu()],
        {},
    ),
}
REFUSED = [
    ("must be contiguous", lambda: torch_npu.npu_convert_weight_to_int4pack(ids(8, 8, 8).int().T)),
    (
        "a multiple of 32 below 64",
        lambda: torch_npu.npu_weight_quant_batchmatmul(
            npu(1, 64, dtype=HALF),
            ids(8, 64, 1).int(),
            npu(4, 8, dtype=HALF),
            antiquant_group_size=16,
        ),
    ),
    ("x1 dtype", lambda: torch_npu.npu_add_rms_norm_dynamic_quant(npu(2, 8), npu(2, 8), npu(8))),
    ("input dtype", lambda: torch_npu.npu_dynamic_quant(npu(2, 2))),
    (
        "group_index must end with the 4 rows",
        lambda: torch_npu.npu_grouped_dynamic_mx_quant(npu(4, 2, dtype=HALF), ids(1, 1).int()),
    ),
]
OUT_OF_SCOPE = [
    ("4-bit floats", lambda: torch_npu.npu_convert_weight_to_int4pack(npu(1, 8))),
    ("quint4x2", lambda: torch_npu.npu_swiglu_quant(npu(2, 16), dst_type=torch.quint4x2)),
    ("round_mode", lambda: torch_npu.npu_dequant_swiglu_quant(npu(2, 2, dtype=HALF), round_mode=0)),
    ("int4", lambda: torch_npu.npu_dynamic_quant(npu(2, 2, dtype=HALF), dst_type=torch_npu.int4)),
]
