"""The operators that end by quantizing, on random arrays, beside float64 NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npujax import compat
from tests.ascend.quantization.test_four_bits import packed
from tests.helpers import assert_near, f64, normal
from tests.ops.quantization.test_quantization import int8

BF16 = jnp.bfloat16


def assert_rounds(q, exact):
    """Only a value that float32 cannot tell from a tie may go either way."""
    assert q.dtype == np.int8
    assert np.abs(f64(q) - exact.clip(-128, 127)).max() <= 0.5 + 1e-3


def assert_dynamic(q, scale, exact):
    exact_scale = np.abs(exact).max(-1) / 127
    assert_near(scale, exact_scale, 8)
    assert_rounds(q, exact / exact_scale[..., None])


def normalized(x1, x2, gamma, beta):
    total, axes = f64(x1) + f64(x2), tuple(range(-gamma.ndim, 0))
    return total / np.sqrt((total**2).mean(axes, keepdims=True) + 1e-6) * f64(gamma) + f64(beta)


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def test_a_static_norm_over_two_axes_rounds_nothing_on_the_way():
    (x1, x2), (gamma, beta) = normal(0, (2, 5, 4, 16), BF16), normal(1, (2, 4, 16), BF16)
    scales, zero_points = 0.01 + np.abs(normal(2, (2, 4, 16), scale=0.02)), int8(3, 4, 16) // 9
    y1, y2, total = compat.npu_add_rms_norm_quant(
        x1, x2, gamma, scales[0], zero_points, beta, scales[1]
    )
    exact = normalized(x1, x2, gamma, beta)
    assert_rounds(y1, exact / scales[0] + zero_points)
    assert_rounds(y2, exact / scales[1])
    assert_array_equal(total, (f64(x1) + f64(x2)).astype(BF16))


def test_a_dynamic_norm_gives_its_second_result_only_for_both_smooth_scales():
    (x1, x2), (gamma, beta, first, second) = (
        normal(0, (2, 2, 3, 16), BF16),
        normal(1, (4, 16), BF16),
    )
    exact = normalized(x1, x2, gamma, beta)

    def results(**options):
        return compat.npu_add_rms_norm_dynamic_quant(x1, x2, gamma, beta=beta, **options)

    y1, y2, _, scale1, scale2 = results(smooth_scale1=first, smooth_scale2=second)
    assert_dynamic(y1, scale1, exact * f64(first))
    assert_dynamic(y2, scale2, exact * f64(second))
    y1, y2, _, scale1, scale2 = results(smooth_scale2=second, y_dtype="quint4x2")
    assert y2.shape == scale2.shape == ()
    assert_array_equal(
        y1, packed(np.rint(7 * exact / np.abs(exact).max(-1, keepdims=True)).astype(int))
    )


def test_each_group_has_its_own_scales():
    x, group = 50 * int8(0, 6, 16).astype(np.int32), [0, 0, 2, 2, 2]
    weight_scale, token_scale, smooth = (
        normal(1, (3, 16), scale=0.01),
        normal(2, 6, scale=0.1),
        normal(3, (3, 8)),
    )
    q, scale = compat.npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale,
        activation_scale=token_scale,
        quant_scale=smooth,
        group_index=[2, 0, 3],
        quant_mode=1,
    )
    floats = x[:5] * f64(weight_scale[group]) * f64(token_scale[:5, None])
    exact = swiglu(floats[:, 8:], floats[:, :8]) * smooth[group]
    assert_dynamic(q[:5], scale[:5], exact)
    assert not q[5].any() and scale[5] == 0
    options = {"smooth_scales": smooth, "group_index": [2, 2, 5], "quant_mode": 1}
    q, reciprocal = compat.npu_swiglu_quant(floats.astype(np.float32), **options)
    assert_dynamic(q, 1 / reciprocal, exact)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_an_experts_first_half(is_tiled):
    x, weight, group = int8(0, 5, 32), int8(1, 3, 32, 64), [0, 0, 2, 2, 2]
    weight_scale, x_scale = normal(2, (3, 64), scale=0.01), normal(3, 5, scale=0.01)
    k, n = np.indices(weight.shape[1:])
    tiles = np.zeros((3, 2, 2, 16, 32), np.int8)
    tiles[:, n // 32, k // 16, k % 16, n % 32] = weight
    given = tiles if is_tiled else weight
    q, scale, _ = compat.npu_grouped_matmul_swiglu_quant(x, given, [2, 2, 5], weight_scale, x_scale)
    product = np.einsum("mk,mkn->mn", f64(x), f64(weight[group]))
    product *= f64(weight_scale[group]) * f64(x_scale[:, None])
    assert_dynamic(q, scale, swiglu(product[:, :32], product[:, 32:]))
