"""Ascend's scales by blocks, beside loops in NumPy, and the products that read them."""

import re
from itertools import pairwise

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npujax import compat
from tests.helpers import assert_near, f64, normal
from tests.ops.quantization.test_quantization import E4M3, int8

MX = {"scale_dtype": 293, "output_dtype": np.float32}
ENDS = [40, 40, 130, 200]


def varied(seed, *shape):
    """Each block has a scale of its own."""
    return (normal(seed, shape) * 2 ** normal(seed + 1, shape, scale=3)).astype(jnp.bfloat16)


def mx_down_the_columns(x):
    """`q`, the stored scales, and what the two stand for."""
    q, stored = np.zeros(x.shape, E4M3), np.zeros((-(-len(x) // 64), x.shape[1], 2), np.uint8)
    restored = np.zeros(x.shape)
    for block, start in enumerate(range(0, len(x), 32)):
        rows = slice(start, start + 32)
        exponent = np.floor(np.log2(np.abs(f64(x[rows])).max(0))) - 8
        q[rows] = (f64(x[rows]) / 2**exponent).clip(-448, 448)
        stored[block // 2, :, block % 2] = 127 + exponent
        restored[rows] = f64(q[rows]) * 2**exponent
    return q, stored, restored


def mx_by_groups(x):
    parts = [mx_down_the_columns(x[start:end]) for start, end in pairwise([0, *ENDS])]
    stored = np.zeros((len(x) // 64 + len(ENDS), x.shape[1], 2), np.uint8)
    for group, (start, (_, own, _)) in enumerate(zip([0, *ENDS], parts, strict=False)):
        stored[start // 64 + group :][: len(own)] = own
    q, restored = (np.concatenate([part[i] for part in parts]) for i in (0, 2))
    return q, stored, restored


def transposed(q, stored, restored):
    return q.T, stored.swapaxes(0, 1), restored.T


def assert_equal(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert_array_equal(f64(a), f64(b), strict=True)


def test_mx_along_each_axis_and_by_groups():
    x = varied(0, 200, 70)
    expected = *transposed(*mx_down_the_columns(x.T))[:2], *mx_down_the_columns(x)[:2]
    assert_equal(compat.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=E4M3), expected)
    got = compat.npu_dynamic_mx_quant(x[None], axis=-2, dst_type=E4M3)
    assert_equal(got, [array[None] for array in expected[2:]])
    assert_equal(compat.npu_grouped_dynamic_mx_quant(x, ENDS, dst_type=E4M3), mx_by_groups(x)[:2])


@pytest.mark.parametrize("element", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_mx_is_the_open_compute_format_in_the_types_of_ml_dtypes(element):
    """There a scale is the largest power of two in its block, over the element type's largest."""
    x = normal(0, (6, 4, 32)) * np.exp2(normal(1, (6, 4, 1), scale=20))
    limits = ml_dtypes.finfo(element)
    exponents = np.floor(np.log2(np.abs(f64(x)).max(-1))) - (limits.maxexp - 1)
    scales = np.exp2(exponents).astype(ml_dtypes.float8_e8m0fnu)
    elements = (f64(x) / f64(scales)[..., None]).clip(float(limits.min), float(limits.max))

    q, stored = compat.npu_dynamic_mx_quant(x.reshape(6, 128), dst_type=element)
    assert_array_equal(stored.reshape(6, 4), scales.view(np.uint8))
    assert_array_equal(f64(q).reshape(x.shape), f64(elements.astype(element)))


def test_the_product_of_mx_operands():
    x1, x1_scale, exact_x1 = transposed(*mx_down_the_columns(varied(0, 70, 3)))
    x2, x2_scale, exact_x2 = mx_down_the_columns(varied(2, 70, 5))
    options = {"pertoken_scale": x1_scale, "pertoken_scale_dtype": 293, "group_sizes": [1, 1, 32]}
    assert_near(compat.npu_quant_matmul(x1, x2, x2_scale, **options, **MX), exact_x1 @ exact_x2, 4)


def test_the_product_of_tiles():
    tile = {"dst_type": E4M3, "col_block_size": 128}
    x1, x1_scale = compat.npu_dynamic_block_quant(varied(0, 3, 200), **tile)
    x2, x2_scale = compat.npu_dynamic_block_quant(varied(2, 200, 130), row_block_size=128, **tile)
    exact_x1 = f64(x1) * np.kron(x1_scale, np.ones((1, 128)))[:, :200]
    exact_x2 = f64(x2) * np.kron(x2_scale, np.ones((128, 128)))[:200, :130]
    options = {"pertoken_scale": x1_scale, "group_sizes": [1, 128, 128], "output_dtype": np.float32}
    assert_near(compat.npu_quant_matmul(x1, x2, x2_scale, **options), exact_x1 @ exact_x2, 4)


def test_a_batch_of_int8_products_with_a_bias_for_each():
    x1, x2, bias = int8(0, 2, 3, 9), int8(1, 5, 9).T, 100 * int8(2, 2, 1, 5).astype(np.int32)
    scale, token_scale = normal(3, 5), normal(4, 3)
    options = {"bias": bias, "pertoken_scale": token_scale, "output_dtype": jnp.bfloat16}
    expected = (f64(x1) @ x2 + bias) * scale * token_scale[:, None]
    assert_near(compat.npu_quant_matmul(x1, x2, scale, **options), expected)


def test_a_packed_scale_keeps_its_offset_with_x64_off():
    packed = compat.npu_trans_quant_param(np.float32([0.5, 0.25]), np.float32([-100, 7]))
    got = compat.npu_quant_matmul(np.int8([[4]]), np.int8([[2, 8]]), packed)
    assert_array_equal(got, [[-96, 15]])


def test_a_weight_with_a_scale_and_an_offset_for_each_group_of_rows():
    x, weight = normal(0, (3, 10), np.float16), int8(1, 10, 4)
    scale, offset, bias = (normal(i, (rows, 4), np.float16) for i, rows in enumerate((3, 3, 1)))
    got = compat.npu_weight_quant_batchmatmul(x, weight, scale, offset, None, None, bias, 4)
    scales, offsets = (f64(array).repeat(4, 0)[:10] for array in (scale, offset))
    assert_near(got, f64(x) @ ((weight + offsets) * scales) + f64(bias), 4)


GROUPS = {"group_list": np.array(ENDS), "split_item": 2}
SPANS = [slice(start, end) for start, end in pairwise([0, *ENDS])]


def test_groups_of_mx_rows():
    x, x_scale, exact_x = transposed(*mx_down_the_columns(varied(0, 70, 200)))
    weights = [mx_down_the_columns(varied(2 + g, 70, 5)) for g in range(4)]
    weight, scale, exact_weight = (list(arrays) for arrays in zip(*weights, strict=True))
    options = {"per_token_scale": [x_scale], "per_token_scale_dtype": 293, **GROUPS, **MX}
    expected = np.concatenate([exact_x[s] @ w for s, w in zip(SPANS, exact_weight, strict=True)])
    for listed in (list, lambda arrays: [np.stack(arrays)]):
        got = compat.npu_grouped_matmul(
            [x], listed(weight), scale=listed(scale), group_type=0, **options
        )
        assert_near(got, [expected], 4)


def test_groups_along_the_summed_axis():
    x, x_scale, exact_x = transposed(*mx_by_groups(varied(0, 200, 3)))
    weight, scale, exact_weight = mx_by_groups(varied(2, 200, 5))
    options = {"group_type": 2, "output_dtype": np.float32, **GROUPS}
    mx = {"scale": [scale], "per_token_scale": [x_scale], "per_token_scale_dtype": 293, **MX}
    got = compat.npu_grouped_matmul([x], [weight], **options | mx)
    assert_near(got, [np.stack([exact_x[:, s] @ exact_weight[s] for s in SPANS])], 4)

    scales = {"scale": [normal(4, 4)], "per_token_scale": [normal(5, 4)]}
    sums = np.stack([f64(x[:, s]) @ f64(weight[s]) for s in SPANS])
    expected = sums * (f64(normal(4, 4)) * normal(5, 4))[:, None, None]
    assert_near(compat.npu_grouped_matmul([x], [weight], **options, **scales), [expected], 4)


def test_groups_of_int8_rows_in_int32_and_with_packed_scales():
    x, weight = int8(0, 200, 9), int8(1, 4, 9, 5)
    sums = np.concatenate([x[s].astype(int) @ w for s, w in zip(SPANS, weight, strict=True)])
    options = {"group_type": 0, **GROUPS}
    (got,) = compat.npu_grouped_matmul([x], [weight], output_dtype=np.int32, **options)
    assert_array_equal(got, sums)
    scales = [compat.npu_trans_quant_param(np.full(5, 2**-8), np.ones(1)) for _ in weight]
    (got,) = compat.npu_grouped_matmul([x], list(weight), scale=scales, **options)
    assert_array_equal(got, np.rint(sums / 256 + 1).clip(-128, 127))


X, Q = np.ones((2, 2), np.float32), np.ones((2, 2), np.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compat.npu_dynamic_mx_quant(X), "dst_type of float4"),
        (lambda: compat.npu_dynamic_quant(X, dst_type=290), "dst_type of hifloat8"),
        (lambda: compat.npu_dynamic_quant(X, dst_type_max=2), "dst_type_max"),
        (lambda: compat.npu_dynamic_mx_quant(X, dst_type=24, scale_alg=2), "scale_alg=2"),
        (lambda: compat.npu_dynamic_block_quant(X, round_mode="round"), "round_mode"),
        (lambda: compat.npu_quantize(X, X[0], None, 16), "quint4x2"),
        (lambda: compat.npu_quant_matmul(Q, Q, X[0], x1_dtype=290), "x1_dtype of hifloat8"),
        (lambda: compat.npu_trans_quant_param(X[0], None, 1), "round_mode=1"),
        (lambda: compat.npu_weight_quant_batchmatmul(X, Q, np.ones(2, np.int64)), "int64"),
    ],
)
def test_what_is_not_implemented(call, message):
    with pytest.raises(NotImplementedError, match=re.escape(message)):
        call()


def test_smoothing_by_channel_multiplies_the_rows():
    x = np.float32([[127, 254], [127, 127]])
    q, scale = compat.npu_dynamic_quant(
        x, smooth_scales=np.float32([1, 4]), quant_mode="perchannel"
    )
    assert q.tolist() == [[32, 64], [127, 127]] and scale.tolist() == [4, 4]


def test_int8_with_scales_by_blocks():
    x1, x2 = np.ones((2, 256), np.int8), np.full((256, 130), 3, np.int8)
    of_x1, of_x2 = np.float32([[1, 2], [3, 4]]), np.float32([[1, 10], [100, 1000]])
    options = {"group_sizes": [1, 128, 128], "output_dtype": jnp.float32}
    got = compat.npu_quant_matmul(x1, x2, of_x2, pertoken_scale=of_x1, **options)
    np.testing.assert_array_equal(got, 384 * (of_x1 @ of_x2).repeat([128, 2], 1))


@pytest.mark.parametrize(("scale_shape", "expected"), [((2, 1), [2, 3]), ((2,), [2, 2])])
def test_with_as_many_rows_as_groups_the_rank_of_scale_decides(scale_shape, expected):
    x, weight = (np.ones(shape, jnp.float8_e4m3fn) for shape in [(2, 1), (2, 1, 1)])
    scales = {"scale": [np.ones(scale_shape, np.float32)], "per_token_scale": [np.float32([2, 3])]}
    options = {"group_list": np.array([2, 2]), "split_item": 2, "group_type": 0}
    (got,) = compat.npu_grouped_matmul([x], [weight], **scales, **options, output_dtype=jnp.float32)
    assert got.ravel().tolist() == expected
