import numpy as np

from tests.ascend.worked import Worked, bfloat, e4m3, half, int8, int32, int64, single, uint8

FLOAT32, INT32, BFLOAT16, QINT8, QUINT8, E4M3 = 6, 3, 15, 12, 13, 24
ROW = half([[254, 5, -127]])
MX = {"input": half([[500, 1, 0.3]]), "dst_type": E4M3}
SIX = {"x1": int8([[2]]), "x2": int8([[3]]), "scale": single([0.5]), "output_dtype": FLOAT32}
ONE = {"x1": int8([[1]]), "x2": int8([[1]]), "scale": single([0.1]), "output_dtype": FLOAT32}
# 0.5 and an offset of -3, which is 509 in nine bits.
PACKED = int64([0x3F000000 | 509 << 37 | 1 << 46])
WORKED = [
    Worked(
        "npu_quantize",
        {"self": half([[1, 3, 5, 600]]), "scales": half([2]), "zero_points": None, "dtype": QINT8},
        [int8([[0, 2, 2, 127]])],
    ),
    Worked(  # Without `div_mode` an axis of 0 is the last.
        "npu_quantize",
        {"self": single([[1, 3], [-9, 100]]), "scales": single([2, 3]), "dtype": QUINT8}
        | {"zero_points": int8([1, 0]), "axis": 0, "div_mode": False},
        [uint8([[3, 9], [0, 255]])],
    ),
    Worked("npu_dynamic_quant", {"input": ROW}, [int8([[127, 2, -64]]), single([2])]),
    Worked(
        "npu_dynamic_quant",
        {"input": half([[254, 0], [127, 0]]), "quant_mode": "perchannel"},
        [int8([[127, 0], [64, 0]]), single([2, 0])],
    ),
    Worked(
        "npu_dynamic_quant",
        {"input": half([[127, 1], [127, 1]]), "smooth_scales": half([[1, 3], [2, 8]])}
        | {"group_index": int32([1, 2]), "quant_mode": "pertensor"},
        [int8([[64, 2], [127, 4]]), single([2])],
    ),
    Worked(
        "npu_dynamic_block_quant",
        {"x": ROW, "col_block_size": 2},
        [int8([[127, 2, -127]]), single([[2, 1]])],
    ),
    Worked("npu_dynamic_mx_quant", MX, [e4m3([[448, 1, 0.3125]]), uint8([[[127, 0]]])]),
    Worked(
        "npu_dynamic_mx_quant",
        {**MX, "scale_alg": 1, "dst_type": 292},
        [e4m3([[256, 0.5, 0.15625]]), uint8([[[128, 0]]])],
    ),
    Worked(
        "npu_dynamic_mx_quant_with_dual_axis",
        {"input": half([[256, 0]]), "dst_type": E4M3},
        [e4m3([[256, 0]]), uint8([[[127, 0]]]), e4m3([[256, 0]]), uint8([[[127, 0], [0, 0]]])],
    ),
    Worked(
        "npu_grouped_dynamic_mx_quant",
        {"x": half([256] * 40 + [512] * 90, 130, 1), "group_index": int32([40, 130])}
        | {"dst_type": E4M3},
        [e4m3([256] * 130, 130, 1), uint8([127, 127, 128, 128, 128, 0, 0, 0], 4, 1, 2)],
    ),
    Worked("npu_quant_matmul", {**SIX, "bias": int32([2])}, [single([[4]])]),
    Worked("npu_quant_matmul", {**SIX, "bias": single([2])}, [single([[5]])]),
    Worked("npu_quant_matmul", {**SIX, "bias": int32([2]), "output_dtype": INT32}, [int32([[8]])]),
    Worked(  # The offset is rounded first, so this is not 3.5, which would round to 4.
        "npu_quant_matmul",
        {**SIX, "offset": single([0.5]), "output_dtype": None},
        [int8([[3]])],
    ),
    Worked("npu_quant_matmul", {**SIX, "scale": PACKED, "output_dtype": None}, [int8([[0]])]),
    Worked("npu_quant_matmul", ONE, [single([[0.0999756]])]),
    Worked("npu_quant_matmul", {**ONE, "pertoken_scale": single([1])}, [single([[0.1]])]),
    Worked("npu_quant_matmul", {**SIX, "output_dtype": BFLOAT16}, [bfloat([[3]])]),
    Worked("npu_trans_quant_param", {"scale": single([0.5]), "offset": single([-3.2])}, [PACKED]),
    Worked(
        "npu_trans_quant_param",
        {"scale": single([0.1]), "offset": single([300])},
        [int64([single([0.0999755859375]).view(np.int32).item() | 255 << 37 | 1 << 46])],
    ),
    Worked(
        "npu_weight_quant_batchmatmul",
        {"x": half([[1]]), "weight": int8([[3]])}
        | {"antiquant_scale": half([0.5]), "antiquant_offset": half([1])},
        [half([[2]])],
    ),
]

FLOAT16, QUINT4X2 = 5, 16
W = [1, 2, 3, 4, 5, 6, -8, -1]
PACKED_W = int32([[-127581407]])  # 0xF8654321
SPARSE_ROW = half([[14, 5, -14, 0, 0, 0, 0, 0]])
TIMES_ONE = {"self": SPARSE_ROW, "scales": half([1]), "zero_points": None, "div_mode": False}
BY_EIGHT = {
    "x1": int8([[20]]),
    "x2": int32([[3]]),
    "scale": int64([[0x3F000000] * 8]),
    "pertoken_scale": single([[1]]),
    "group_sizes": [0, 0, 1],
    "output_dtype": FLOAT16,
}
WORKED += [
    Worked("npu_convert_weight_to_int4pack", {"weight": int32([W])}, [PACKED_W]),
    Worked("npu_convert_weight_to_int4pack", {"weight": int32([W]) + 16}, [PACKED_W]),
    Worked("npu_quantize", {**TIMES_ONE, "dtype": QUINT4X2}, [int32([[0x857]])]),
    Worked("npu_quantize", {**TIMES_ONE, "dtype": INT32}, [int32([[0x857]])]),
    Worked(
        "npu_dynamic_quant",
        {"input": SPARSE_ROW, "dst_type": QUINT4X2},
        [int32([[0x927]]), single([2])],
    ),
    Worked(
        "npu_weight_quant_batchmatmul",
        {"x": half([[2]]), "weight": PACKED_W}
        | {"antiquant_scale": half([0.5]), "antiquant_offset": half([1])},
        [half([[2, 3, 4, 5, 6, 7, -7, 0]])],
    ),
    Worked(  # Here `x2` is the transpose of a packed row.
        "npu_quant_matmul",
        {"x1": int32([[0x927]]), "x2": PACKED_W, "scale": single([0.5])}
        | {"pertoken_scale": single([2]), "output_dtype": FLOAT16},
        [half([[-10]])],
    ),
    Worked("npu_quant_matmul", BY_EIGHT, [half([[18] + [0] * 7])]),
    Worked("npu_quant_matmul", {**BY_EIGHT, "offset": single([12] * 8)}, [half([[30] + [12] * 7])]),
]

SUMMED = {"x1": half([[1, 3]]), "x2": half([[2, 1]]), "gamma": half([1, 1])}
TOTAL, NO_Y, NO_SCALE = half([[3, 4]]), int8(0), single(0)
GATED = half([[1, 2, 3, 4]])
FROM_THE_RIGHT = [int8([[46, 127]]), single([0.061859])]
WORKED += [
    Worked(
        "npu_add_rms_norm_quant",
        {**SUMMED, "scales1": single([0.1, 0.1]), "zero_points1": int32([1, 1])},
        [int8([[9, 12]]), int8([[0, 0]]), TOTAL],
    ),
    Worked(  # y is [1.84853, 1.13137].
        "npu_add_rms_norm_quant",
        {**SUMMED, "scales1": single([10, 10]), "zero_points1": None, "beta": half([1, 0])}
        | {"scales2": single([100, 1]), "zero_points2": int32([0, -3]), "div_mode": False},
        [int8([[18, 11]]), int8([[127, -2]]), TOTAL],
    ),
    Worked(
        "npu_add_rms_norm_dynamic_quant",
        SUMMED,
        [int8([[95, 127]]), NO_Y, TOTAL, single([0.0089084]), NO_SCALE],
    ),
    Worked(
        "npu_add_rms_norm_dynamic_quant",
        {**SUMMED, "smooth_scale2": half([2, 1]), "output_mask": [False, True]},
        [NO_Y, int8([[127, 85]]), TOTAL, NO_SCALE, single([0.0133626])],
    ),
    Worked(
        "npu_swiglu_quant", {"x": GATED, "quant_mode": 1}, [int8([[46, 127]]), single([16.16576])]
    ),
    Worked(  # h is [2.85772, 7.85611], and the last row is in no group.
        "npu_swiglu_quant",
        {"x": GATED.repeat(3, 0), "smooth_scales": single([1, 10]), "group_index": int32([1, 2])}
        | {"offsets": single([[0, 1], [-9, 0]])},
        [int8([[3, 9], [20, 79], [0, 0]]), single([0, 0, 0])],
    ),
    Worked(
        "npu_dequant_swiglu_quant",
        {"x": int32([[0, 1, 2, 3]]), "bias": int32([1, 1, 1, 1]), "quant_mode": 1}
        | {"weight_scale": single([[0.25] * 4]), "activation_scale": single([[4]])},
        FROM_THE_RIGHT,
    ),
    Worked(
        "npu_dequant_swiglu_quant",
        {"x": GATED, "quant_mode": 1, "activate_left": True},
        [int8([[40, 127]]), single([0.055483])],
    ),
    Worked(
        "npu_dequant_swiglu_quant",
        {"x": GATED.repeat(2, 0), "quant_scale": single([0.5, 0.1]), "quant_offset": single([0, 1])}
        | {"group_index": int64([1, 1])},
        [int8([[6, 16], [30, 80]]), single([0, 0])],
    ),
    Worked(  # The pairs (1, 2) and (9, -9) give 2.53739 and -41.99972.
        "npu_dequant_swiglu_quant",
        {"x": half([[1, 2, 9, -9]]), "swiglu_mode": 1},
        [int8([[3, -42]]), single([0])],
    ),
    Worked(
        "npu_dequant_swiglu_quant",
        {"x": half([[1, 9, 2, -9]]), "swiglu_mode": 2},
        [int8([[3, -42]]), single([0])],
    ),
]
