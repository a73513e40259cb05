"""The situations that `torch_npu`'s own tests set up, checked on every element of every result."""

import numpy as np
import pytest

from npujax import compat, reference
from tests.helpers import assert_rounded_once, f64, normal


def uniform(seed, low, high, shape, dtype):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
@pytest.mark.parametrize("power", [1, 0.9])
def test_adam_on_normal_draws_with_negative_v(kind, power):
    var, m, v, grad = arrays = [normal(seed, (2, 2, 2, 2), kind) for seed in range(4)]
    options = dict.fromkeys(("lr", "beta1", "beta2", "epsilon"), 0.2)
    with np.errstate(invalid="ignore"):
        exact = reference.apply_adam(*arrays, beta1_power=power, beta2_power=power, **options)
    compat.npu_apply_adam(power, power, 0.2, 0.2, 0.2, 0.2, grad, False, False, out=(var, m, v))
    defined = ~np.isnan(exact[0])
    assert not defined.all() and defined.any() == (power != 1)
    np.testing.assert_array_equal(np.isnan(var), ~defined)
    for got, expected in [(var[defined], exact[0][defined]), (m, exact[1]), (v, exact[2])]:
        assert_rounded_once(got, expected, 1 + np.abs(expected))


@pytest.mark.parametrize(
    ("lr", "beta2", "mode", "v_scale"), [(0.0, 0.99, (), 1), (5e-5, 0.999, (0, 1), 0.1)]
)
def test_bert_adam_published_values(lr, beta2, mode, v_scale):
    """Upstream lists one `v` for both cases. With `beta2=0.999` a tenth of it is right."""
    var, grad = uniform(0, -32, 21, 321538, np.float32), uniform(1, -0.05, 0.03, 321538, np.float32)
    grad[:3] = 0.013783725, 0.018063629, -0.021058742
    out = var.copy(), np.zeros_like(var), np.zeros_like(var)
    compat.npu_bert_apply_adam(lr, 0.9, beta2, 1e-6, grad, -1.0, 0.0, 0.0, *mode, out=out)
    np.testing.assert_array_equal(out[0], var)
    np.testing.assert_allclose(out[2][:3] / v_scale, [1.8999e-6, 3.2629e-6, 4.4347e-6], rtol=3e-5)
    assert_rounded_once(out[1], 0.1 * f64(grad))
    assert_rounded_once(out[2], (1 - beta2) * f64(grad) ** 2)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("shape", "max_norm", "p"),
    [((5, 3), 0.1, 2), ((10, 4), 0.2, 0), ((3, 3), 0.5, 1), ((4, 6), 1, 10)],
)
def test_renorm_of_half_the_rows(kind, shape, max_norm, p):
    table, ids = uniform(0, 0, 100, shape, kind), uniform(1, 0, shape[0], shape[0] // 2, np.int64)
    exact = reference.embedding_renorm(table, ids, max_norm, p)
    compat.embedding_renorm_(table, ids, max_norm, p)
    assert_rounded_once(table, exact)


@pytest.mark.parametrize("kind", [np.float32, np.float16])
@pytest.mark.parametrize(("rows", "inner", "outer"), [(6144, 1024, 256), (123, 456, 789)])
def test_linear_at_full_size(kind, rows, inner, outer):
    shapes = [(rows, inner), (outer, inner), outer]
    arrays = [uniform(seed, -2, 2, shape, kind) for seed, shape in enumerate(shapes)]
    got = compat.npu_linear(*arrays)
    assert got.dtype == kind
    assert_rounded_once(got, reference.linear(*arrays), reference.linear(*map(np.abs, arrays)))


def test_mhc_post_of_one_float16_token():
    shapes = [(1, 1, 4, 512), (1, 1, 4, 4), (1, 1, 512), (1, 1, 4)]
    arrays = [uniform(i, 0, 1, s, (np.float16, np.float32)[i % 2]) for i, s in enumerate(shapes)]
    got = compat.npu_mhc_post(*arrays)
    assert got.dtype == np.float16
    assert_rounded_once(got, reference.mhc_post(*arrays))
