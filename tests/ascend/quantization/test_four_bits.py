"""Products of 4-bit values, beside float64 NumPy on the values before they were packed."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npujax import compat
from tests.helpers import assert_near, f64, normal

HALF = np.float16


def nibbles(seed, *shape):
    return np.random.default_rng(seed).integers(-8, 8, shape, np.int32)


def packed(values):
    """Two values to a byte, the first in its low half, and four bytes to a little-endian int32."""
    low_bits = np.ascontiguousarray(values).astype(np.uint8) & 15
    return (low_bits[..., ::2] | low_bits[..., 1::2] << 4).view("<i4")


def as_given(weight, is_transposed):
    return packed(weight.mT).mT if is_transposed else packed(weight)


each_order = pytest.mark.parametrize("is_transposed", [False, True])


def test_packing_and_the_two_quantizers():
    weight, x = nibbles(0, 2, 3, 16), normal(1, (3, 16), HALF, scale=5)
    assert_array_equal(compat.npu_convert_weight_to_int4pack(weight), packed(weight))
    static = compat.npu_quantize(x, np.ones(16, HALF), None, "quint4x2", div_mode=False)
    assert_array_equal(static, packed(np.rint(x).clip(-8, 7).astype(int)))
    q, scale = compat.npu_dynamic_quant(x, dst_type="quint4x2")
    exact_scale = np.abs(f64(x)).max(1) / 7
    assert_near(scale, exact_scale, 1)
    assert_array_equal(q, packed(np.rint(f64(x) / exact_scale[:, None]).astype(int)))


@each_order
def test_floats_by_four_bits_in_groups_of_rows(is_transposed):
    x, weight = normal(0, (3, 64), HALF), nibbles(1, 64, 16)
    scale, offset = normal(2, (2, 2, 16), HALF)
    got = compat.npu_weight_quant_batchmatmul(
        x, as_given(weight, is_transposed), scale, offset, antiquant_group_size=32
    )
    assert_near(got, f64(x) @ ((weight + f64(offset).repeat(32, 0)) * f64(scale).repeat(32, 0)), 1)


@pytest.mark.slow
@each_order
@pytest.mark.parametrize("scale_shape", [(3, 16), (3, 2, 16)])
def test_experts_of_four_bits(scale_shape, is_transposed):
    x, weight, bias = normal(0, (6, 64), jnp.bfloat16), nibbles(1, 3, 64, 16), normal(3, (3, 16))
    scale, offset = normal(2, (2, *scale_shape), jnp.bfloat16)
    (got,) = compat.npu_grouped_matmul(
        [x],
        [as_given(weight, is_transposed)],
        bias=[bias],
        antiquant_scale=[scale],
        antiquant_offset=[offset],
        group_list=np.array([2, 2, 6]),
        group_type=0,
        split_item=2,
    )

    def for_each_row(numbers):
        by_block = f64(numbers).reshape(3, -1, 16)
        return by_block.repeat(64 // by_block.shape[1], 1)

    matrices, group = (weight + for_each_row(offset)) * for_each_row(scale), [0, 0, 2, 2, 2, 2]
    assert_near(got, np.einsum("mk,mkn->mn", f64(x), matrices[group]) + bias[group], 1)


@each_order
def test_four_bits_by_four_bits(is_transposed):
    x, weight, scale, token_scale = (
        nibbles(0, 3, 24),
        nibbles(1, 24, 16),
        normal(2, 16),
        normal(3, 3),
    )
    got = compat.npu_quant_matmul(
        packed(x),
        as_given(weight, is_transposed),
        scale,
        pertoken_scale=token_scale,
        output_dtype=HALF,
    )
    assert_near(got, x @ weight * f64(scale) * f64(token_scale)[:, None], 1)


def test_int8_by_four_bits_is_the_plain_product_once_the_eight_is_put_back():
    x, weight = (16 * nibbles(0, 3, 32)).astype(np.int8), nibbles(1, 32, 8)
    scale, token_scale = normal(2, (2, 8), HALF).astype(np.float32), normal(3, (3, 1))
    matrix = weight * f64(scale).repeat(16, 0)
    got = compat.npu_quant_matmul(
        x,
        packed(weight),
        scale.view(np.uint32).astype(np.int64),
        offset=(8 * matrix.sum(0)).astype(np.float32),
        pertoken_scale=token_scale,
        group_sizes=[0, 0, 16],
        output_dtype=HALF,
    )
    assert x.min() == -128
    assert_near(got, x @ matrix * f64(token_scale), 1)


def test_what_is_refused():
    x, weight = packed(nibbles(0, 1, 16)), packed(nibbles(1, 16, 8))
    with pytest.raises(NotImplementedError, match="a scale by groups"):
        compat.npu_quant_matmul(x, weight, np.ones((2, 8)), output_dtype=HALF)
    with pytest.raises(NotImplementedError, match="an x of int32 with 4 bits"):
        groups = {"group_list": np.array([1]), "group_type": 0, "split_item": 2}
        compat.npu_grouped_matmul([x], [weight[None]], **groups)
    with pytest.raises(ValueError, match=r"\[K, N / 8\] or \[K / 8, N\] with a K of 5"):
        compat.npu_weight_quant_batchmatmul(np.ones((1, 5)), weight, np.ones(1))
    with pytest.raises(ValueError, match="a last axis that is a multiple of 8"):
        compat.npu_dynamic_quant(np.ones((1, 4)), dst_type="quint4x2")
