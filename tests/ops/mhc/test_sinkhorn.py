from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npujax import compat, mhc_sinkhorn, reference
from tests.helpers import (
    SEEDS,
    around,
    assert_rounded_once,
    differences,
    f64,
    normal,
    quick_and_slow,
)

pytestmark = pytest.mark.usefixtures("implementation")


def check(x, **options):
    y, pull = jax.vjp(partial(mhc_sinkhorn, **options), x)
    assert y.dtype == (np.float64 if x.dtype == np.float64 else np.float32)
    exact = reference.mhc_sinkhorn(x, **options)
    # An exponential magnifies the rounding of its argument by that argument's size.
    growth = 1 + min(np.abs(f64(x)).max(initial=0), 14)
    assert_rounded_once(y, exact, growth * np.maximum(exact, 1e-30))
    grad = normal(1, x.shape, y.dtype)
    (dx,) = pull(grad)
    assert dx.dtype == x.dtype
    expected, error = differences(partial(reference.mhc_sinkhorn, **options), x, grad, x.ndim - 2)
    assert_rounded_once(dx, expected, np.abs(grad).max(initial=0), extra=error)


@pytest.mark.parametrize("n", quick_and_slow([1, 2, 4, 6, 17], 1, 4))
def test_every_element_and_gradient(n, dtype):
    check(normal(0, (2, 3, n, n), dtype, scale=2))


@pytest.mark.edges
@pytest.mark.parametrize(
    ("lead", "n", "num_iters"),
    [((), 3, 1), ((2, 0), 2, 2), ((2,), 0, 3), ((2, 1, 3), 5, 2), ((3,), 2, 100)],
)
@settings(max_examples=8)
@given(seed=SEEDS, eps=st.sampled_from([0, 1e-6, 0.01, 0.5]))
@pytest.mark.slow
def test_any_values_and_epsilon_in_odd_shapes(lead, n, num_iters, seed, eps):
    check(normal(seed, (*lead, n, n)), eps=eps, num_iters=num_iters)


@pytest.mark.edges
@pytest.mark.slow
# A lane of a vector is a token. At this size a kernel's chunk holds 364 to 368 of them.
@pytest.mark.parametrize("tokens", [*around(4, 8, 16), 364, 365, 368, 369])
def test_token_counts_around_each_vector_and_chunk(tokens):
    check(normal(0, (tokens, 3, 3), jnp.bfloat16))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_token_spoils_no_other(bad):
    x = normal(0, (19, 3, 3))
    x[5, 1, 1] = bad
    y, pull = jax.vjp(mhc_sinkhorn, x)
    for result in (y, *pull(normal(1, x.shape))):
        assert list(np.flatnonzero(np.isnan(result).any((1, 2)))) == [5]


def test_the_gradient_of_epsilon():
    x, grad, step = normal(0, (19, 3, 3)), normal(1, (19, 3, 3)), 1e-6
    above, below = (reference.mhc_sinkhorn(x, eps=0.1 + h) for h in (step, -step))
    terms = grad * (above - below) / (2 * step)
    got = jax.grad(lambda eps: jnp.sum(grad * mhc_sinkhorn(x, eps=eps)))(0.1)
    assert_rounded_once(got, terms.sum(), np.abs(terms).sum())


@pytest.mark.parametrize("num_iters", [1, 20, 500])
@pytest.mark.slow
def test_huge_logits(num_iters, dtype):
    x = np.sign(normal(0, (50, 4, 4))).astype(dtype) * dtype.type(1e4)
    y, pull = jax.vjp(partial(mhc_sinkhorn, num_iters=num_iters), x)
    np.testing.assert_allclose(y, reference.mhc_sinkhorn(x, num_iters=num_iters), atol=1e-5)
    assert np.isfinite(f64(pull(normal(1, y.shape, y.dtype))[0])).all()


def test_a_masked_logit_is_no_special_case():
    x = np.array([[0, -np.inf], [1, 2]], np.float32)
    assert_rounded_once(mhc_sinkhorn(x), reference.mhc_sinkhorn(x), 1)
    assert np.isfinite(jax.grad(lambda x: mhc_sinkhorn(x)[0, 0])(x)).all()


def test_columns_sum_to_one_and_rows_come_close():
    x = normal(0, (100, 4, 4), scale=2)
    early, late = (f64(mhc_sinkhorn(x, num_iters=k)) for k in (2, 500))
    np.testing.assert_allclose(early.sum(-2), 1, atol=1e-5)
    assert np.abs(early.sum(-1) - 1).max() > 0.1 > 1e-5 > np.abs(late.sum(-1) - 1).max()


@pytest.mark.parametrize("count", [3.0, np.int8(3), np.array([3])])
def test_a_count_in_another_spelling(count):
    x = normal(0, (4, 4))
    np.testing.assert_array_equal(mhc_sinkhorn(x, num_iters=count), mhc_sinkhorn(x, num_iters=3))


def test_the_program_does_not_grow_with_iterations_or_many_streams():
    def lines(n, num_iters):
        f = jax.grad(lambda x: mhc_sinkhorn(x, num_iters=num_iters).sum())
        return jax.jit(f).lower(jnp.zeros((2, n, n))).as_text().count("\n")

    assert lines(4, 10_000) == lines(4, 40)
    assert lines(200, 20) <= lines(16, 20)


@pytest.mark.parametrize("n", [4, 8])
def test_compat_returns_each_step_when_asked(n):
    x, options = normal(0, (2, 3, n, n)), {"eps": 0.01, "num_iters": 3}
    y, *rest = compat.npu_mhc_sinkhorn(x, **options)
    assert rest == [None, None]
    np.testing.assert_array_equal(y, mhc_sinkhorn(x, **options))
    same, norm_out, sum_out = compat.npu_mhc_sinkhorn(x, out_flag=1, **options)
    np.testing.assert_array_equal(same, y)
    assert (norm_out.shape, sum_out.shape) == ((2 * 3 * 6 * n * 8,), (2 * 3 * 6 * 8,))
    matrices = f64(norm_out).reshape(3, 2, 2, 3, n, 8)[..., :n]
    divisors = f64(sum_out).reshape(3, 2, 2, 3, 8)[..., :n]
    for k in range(3):
        exact = reference.mhc_sinkhorn(x, eps=0.01, num_iters=k + 1)
        np.testing.assert_allclose(matrices[k, 1], exact, rtol=1e-5)
    np.testing.assert_allclose(divisors[:, 1], matrices[:, 0].sum(-2) + 0.01, rtol=1e-5)
    np.testing.assert_allclose(divisors[1:, 0], matrices[:-1, 1].sum(-1) + 0.01, rtol=1e-5)
