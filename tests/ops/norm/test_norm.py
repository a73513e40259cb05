from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import given

import npujax
from npujax import compat, reference
from tests.helpers import (
    NATIVE_DTYPES,
    SEEDS,
    around,
    assert_near,
    assert_rounded_once,
    bits,
    f64,
    in_pytorch,
    normal,
    with_gradients,
)


def torch_norm(x, gamma):
    return F.rms_norm(x, gamma.shape, gamma, 0.01)


norm = partial(npujax.rms_norm, epsilon=0.01)


def test_the_worked_values():
    x, gamma, dy = (np.array(a, np.float32) for a in ([3, 4], [1, 2], [1, 0]))
    y, rstd = compat.npu_rms_norm(x, gamma, 0)
    dx, _ = compat.npu_rms_norm_backward(dy, x, gamma, rstd)
    expected = [0.84853, 2.26274, 0.28284, 0.18102, -0.13576]
    np.testing.assert_allclose(np.concatenate([y, rstd, dx]), expected, atol=1e-5)


def test_the_references_are_pytorchs():
    x, residual, gamma = normal(0, (3, 4, 5)), normal(1, (3, 4, 5)), normal(2, (4, 5))
    y, total = reference.add_rms_norm(x, residual, gamma, epsilon=0.01)
    np.testing.assert_array_equal(total, f64(x) + residual)
    np.testing.assert_allclose(y, in_pytorch(torch_norm, y, total, gamma)[0], rtol=1e-13)


@pytest.mark.edges
@pytest.mark.usefixtures("implementation")
def test_any_values_and_their_gradients(dtype):
    gradients = jax.jit(partial(with_gradients, norm))

    @given(SEEDS)
    def check(seed):
        grad, x = (normal([seed, i], (2, 3, 5, 7), dtype) for i in range(2))
        gamma = normal([seed, 2], (5, 7), dtype)
        got, exact = gradients(grad, x, gamma), in_pytorch(torch_norm, grad, x, gamma)
        assert_rounded_once(got[0], exact[0])
        assert_near(got, exact)

    check()


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, n) for n in around(2, 16, 64)] + [(1100, 130), (40, 5000)])
@pytest.mark.usefixtures("each_kernel")
def test_sizes_around_each_vector_and_part(shape):
    grad, x, gamma = normal(0, shape), normal(1, shape), normal(2, shape[1])
    got, exact = with_gradients(norm, grad, x, gamma), in_pytorch(torch_norm, grad, x, gamma)
    assert_near(got[::2], exact[::2], 4)
    assert_rounded_once(
        got[1], exact[1], np.abs(grad * gamma).max() / np.hypot(x, 0.1).mean(1, keepdims=True)
    )


@pytest.mark.parametrize("kind", NATIVE_DTYPES[1:])
@pytest.mark.usefixtures("implementation")
def test_the_rounded_sum_is_what_is_normalized(kind):
    x, residual, dy, dtotal = (normal(seed, (64, 33), kind) for seed in range(4))
    x[0], residual[0] = x[0] / kind(2**14), residual[0] / kind(2**15)  # Subnormal in float16.
    gamma, add = normal(4, 33), partial(npujax.add_rms_norm, epsilon=0.01)
    (y, total), dx, dresidual, dgamma = with_gradients(add, (dy, dtotal), x, residual, gamma)
    rounded = (f64(x) + f64(residual)).astype(kind)
    np.testing.assert_array_equal(bits(total), bits(rounded))
    exact, exact_dx, exact_dgamma = in_pytorch(torch_norm, dy, rounded, gamma)
    assert_rounded_once(y, exact)
    assert_near((dx, dresidual, dgamma), (*[exact_dx + f64(dtotal)] * 2, exact_dgamma))
    assert (y.dtype, dx.dtype, dgamma.dtype) == (kind, kind, np.float32)


@pytest.mark.edges
@pytest.mark.parametrize("kind", NATIVE_DTYPES[1:])
@pytest.mark.usefixtures("implementation")
def test_any_float32_residual_keeps_the_sum_in_float32(kind):
    x, dy = (normal(seed, (64, 33), kind) for seed in range(2))
    residual, dtotal, gamma = normal(2, (64, 33)), normal(3, (64, 33)), normal(4, 33)
    add = partial(npujax.add_rms_norm, epsilon=0.01)
    got = with_gradients(add, (dy, dtotal), x, residual, gamma)

    def in_torch(x, residual, gamma):
        return torch_norm(x + residual, gamma), x + residual

    assert_near(got, in_pytorch(in_torch, (dy, dtotal), x, residual, gamma))
    assert [a.dtype for a in jax.tree.leaves(got)] == [kind, np.float32, kind, *[np.float32] * 2]
    with pytest.raises(TypeError, match="residual must have the dtype of x"):
        add(residual, x, gamma)


@pytest.mark.usefixtures("formula_or_kernel")
def test_the_backward_operator_sums_dgamma_in_float32():
    ones = jnp.ones((1001, 2), jnp.bfloat16)
    _, dgamma = compat.npu_rms_norm_backward(ones, ones, ones[0], jnp.full((1001, 1), 3.0))
    assert dgamma.dtype == np.float32 and dgamma.tolist() == [3003, 3003]


@pytest.mark.usefixtures("formula_or_kernel")
def test_rstd_has_a_gradient():
    x, gamma, drstd = normal(0, (3, 5)), normal(1, 5), normal(2, (3, 1))
    got = with_gradients(lambda x: compat.npu_rms_norm(x, gamma, 0.01)[1], drstd, x)
    assert_near(got, in_pytorch(lambda x: (x.square().mean(-1, True) + 0.01).rsqrt(), drstd, x))
