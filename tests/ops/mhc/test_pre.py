from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import npujax
from npujax import compat, reference
from tests.ascend.mhc import cases
from tests.helpers import (
    NATIVE_DTYPES,
    SEEDS,
    VECTOR_SIZES,
    assert_rounded_once,
    assert_same,
    differences,
    f64,
    normal,
    quick_and_slow,
)

pytestmark = pytest.mark.usefixtures("any_form")

# Large and unequal, so that a misplaced one shows.
EPS = {"norm_eps": 0.3, "hc_eps": 0.05}


def inputs(lead, n, width, dtype, groups=3, gamma=True, parameters=np.float32, seed=0):
    rows = sum([n, n, n * n][:groups])
    return [
        normal(seed, (*lead, n, width), dtype),
        normal(seed + 1, (rows, n * width), parameters, scale=max(1, n * width) ** -0.5),
        np.array([0.5, -0.8, 1.3][:groups]).astype(parameters),
        normal(seed + 2, rows, parameters),
        normal(seed + 3, (n, width), parameters) if gamma else None,
    ]


def call(module, x, phi, alpha, bias, gamma, **options):
    f = module.mhc_head if alpha.shape[-1] == 1 else module.mhc_pre
    return f(x, phi, alpha, bias, gamma=gamma, **{**EPS, **options})


def like(results):
    return jax.tree.map(lambda r: normal(4, r.shape, r.dtype), results)


def assert_close(got, exact, extra=0.0):
    """An element sums terms about as large as the largest element, or as 1, in two stages."""
    assert_rounded_once(got, exact, 2 * np.abs(exact).max(initial=1), extra)


def check(arrays):
    results, pull = jax.vjp(partial(call, npujax), *arrays)
    jax.tree.map(assert_close, results, call(reference, *arrays))
    h_in, *coefficients = jax.tree.leaves(results)
    wide = np.float64 if arrays[0].dtype == np.float64 else np.float32
    assert h_in.dtype == arrays[0].dtype and all(c.dtype == wide for c in coefficients)
    grad = like(results)
    for i, (got, array) in enumerate(zip(pull(grad), arrays, strict=True)):
        if array is not None:
            assert got.dtype == array.dtype

            def moved(value, i=i):
                return call(reference, *arrays[:i], value, *arrays[i + 1 :])

            assert_close(got, *differences(moved, array, grad, 0 if i else array.ndim - 2))


@pytest.mark.parametrize(
    ("n", "groups"), quick_and_slow([(1, 3), (4, 3), (3, 2), (4, 1), (17, 1)], (4, 3))
)
def test_every_element_and_gradient(n, groups, dtype):
    parameters = np.float64 if dtype == np.float64 else np.float32
    check(inputs((2, 3), n, 5, dtype, groups, parameters=parameters))


F32, BF16, F16 = NATIVE_DTYPES


@pytest.mark.edges
@pytest.mark.parametrize(
    ("lead", "n", "width", "kinds", "groups", "gamma"),
    [
        ((), 2, 3, (F16, BF16), 3, False),
        ((2, 0), 3, 2, (BF16, F32), 2, True),
        ((2,), 2, 0, (F32, F16), 3, True),
        ((2, 1, 3), 1, 6, (BF16, F16), 1, False),
    ],
)
@settings(max_examples=4)
@given(seed=SEEDS)
@pytest.mark.slow
def test_any_values_in_odd_shapes_and_dtypes(lead, n, width, kinds, groups, gamma, seed):
    check(inputs(lead, n, width, kinds[0], groups, gamma, kinds[1], seed))


@pytest.mark.parametrize("norm_eps", [1e-6, 1e-30])
@pytest.mark.slow
def test_a_padding_token_and_huge_logits_stay_finite(norm_eps, dtype):
    x, phi, alpha, bias, _ = inputs((3,), 4, 16, dtype)
    x[1] = 0
    bias = np.sign(bias) * np.float32(1e4)

    def layer(module, x, *parameters):
        h_in, h_post, logits = module.mhc_pre(x, *parameters, norm_eps=norm_eps)
        return module.mhc_post(x, module.mhc_sinkhorn(logits), h_in, h_post)

    y, pull = jax.vjp(partial(layer, npujax), x, phi, alpha, bias)
    assert not f64(y[1]).any()
    assert all(np.isfinite(f64(a)).all() for a in (y, *pull(like(y))))


def test_float16_streams_whose_squares_overflow():
    x, *rest = inputs((3,), 4, 16, np.float16)
    x = x * np.float16(1e3)
    jax.tree.map(assert_close, call(npujax, x, *rest), call(reference, x, *rest))


def check_by_chain_rule(tokens, n, width, kind, wrap=lambda f: f):
    """For sizes at which differences would take too long."""
    arrays = x, phi, alpha, bias, gamma = inputs((tokens,), n, width, kind)
    results, pull = jax.vjp(wrap(partial(call, npujax)), *arrays)
    *exact, inv_rms, h_mix, h_pre = cases.pre(*arrays, **EPS, out_flag=1, inner_precise=0)
    jax.tree.map(assert_close, results[:2], tuple(exact[:2]))
    # Each logit is a sum over a whole token, whose terms are together far larger than it is.
    magnitudes = np.abs(f64(x) * gamma).reshape(tokens, -1) @ np.abs(f64(phi[2 * n :])).T
    logit_terms = abs(alpha[2]) * inv_rms[:, None] * magnitudes + np.abs(bias[2 * n :])
    assert_rounded_once(results[2], exact[2], logit_terms.reshape(tokens, n, n))
    grads, parameters = like(results), [*map(f64, (phi, alpha, gamma))]
    per_token = [f64(x), inv_rms, h_mix, h_pre, exact[1], *map(f64, grads)]

    def one_token(t):
        x, *rest = (a[t : t + 1] for a in per_token)
        return cases.exact_pre_gradients(x, *parameters, *rest, EPS["hc_eps"])

    exact_dx, *terms = map(np.stack, zip(*map(one_token, range(tokens)), strict=True))
    dx, *sums = pull(grads)
    assert_close(dx, exact_dx[:, 0])
    for got, by_token in zip(sums, terms, strict=True):
        assert_rounded_once(got, by_token.sum(0), np.abs(by_token).sum(0).max())


@pytest.mark.edges
@pytest.mark.slow
# A kernel takes 24 tokens and 1024 columns at a time, and splits narrow streams from 512 tokens.
@pytest.mark.parametrize(
    ("tokens", "n", "width", "kind"),
    [
        (23, 3, 341, F16),
        (24, 4, 256, BF16),
        (25, 5, 205, F32),
        (49, 2, 1100, BF16),
        (777, 2, 9, F16),
    ],
)
def test_sizes_around_a_block(tokens, n, width, kind):
    check_by_chain_rule(tokens, n, width, kind)


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.slow
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
def test_widths_around_each_vector(kind):
    for width in VECTOR_SIZES:
        check_by_chain_rule(5, 1, width, kind, jax.jit)


@pytest.mark.slow
def test_16_bit_streams_under_checkpoint():
    check_by_chain_rule(129, 4, 512, BF16, jax.checkpoint)
    arrays = inputs((129,), 4, 512, BF16)
    jax.tree.map(assert_close, call(npujax, *arrays), call(reference, *arrays))


@pytest.mark.slow
def test_blocks_under_vmap_and_a_second_derivative():
    x, phi, *rest = inputs((2, 130), 4, 512, jnp.bfloat16)

    def penalty(phi, x):
        return jnp.sum(jax.grad(lambda p: call(npujax, x, p, *rest)[1].sum())(phi) ** 2)

    got = jax.vmap(jax.grad(penalty), (None, 0))(phi, x)
    exact = np.stack([jax.grad(penalty)(phi, half.astype(np.float32)) for half in x])
    # An accelerator takes second derivatives through bfloat16.
    np.testing.assert_allclose(got, exact, atol=float(jnp.finfo(x.dtype).eps) * np.abs(exact).max())


@pytest.mark.parametrize("groups", quick_and_slow([2, 3], 3))
@pytest.mark.parametrize("with_gamma", quick_and_slow([False, True], True))
def test_compat(groups, with_gamma):
    x, phi, alpha, bias, gamma = arrays = inputs((2, 3), 4, 5, np.float32, groups, with_gamma)
    forward = partial(compat.npu_mhc_pre, x, phi, alpha, bias, gamma=gamma, **EPS)
    expected, pull = jax.vjp(partial(call, npujax), *arrays)
    h_in, h_post, h_res, inv_rms, h_mix, h_pre = forward(out_flag=1)
    assert_same(forward(), (h_in, h_post, h_res, None, None, None))
    assert_same((h_in, h_post), expected[:2])
    assert_same(h_res, expected[2] if groups == 3 else np.zeros(1, np.float32))
    assert_close(inv_rms, ((f64(x) ** 2).mean((-2, -1)) + EPS["norm_eps"]) ** -0.5)
    assert_close(h_mix, (f64(x) * (f64(gamma) if with_gamma else 1)).reshape(2, 3, 20) @ f64(phi).T)
    assert_close(h_in, np.einsum("...i,...id->...d", f64(h_pre), f64(x)))

    saved = *like((h_in, h_post, h_res)), inv_rms, h_mix, h_pre, h_post, gamma, EPS["hc_eps"]
    dx, *rest, dgamma = pull(like(expected))
    rest.append(dgamma if with_gamma else np.zeros((4, 5), np.float32))
    assert_same(compat.npu_mhc_pre_backward(x, phi, alpha, *saved), (dx, *rest))
    assert_same(compat.npu_mhc_pre_backward(x, phi, alpha, *saved, x), (dx + x, *rest))


def test_inner_precise_rounds_ties_away_from_zero():
    tie, up = 1 + 2.0**-11, 1 + 2.0**-10
    x = np.float32([tie, -tie, tie - 2.0**-23]).reshape(3, 1, 1)
    phi, ones = np.float32([[1], [tie], [-tie]]), np.ones(3, np.float32)
    h_mix = compat.npu_mhc_pre(x, phi, ones, ones, out_flag=1, inner_precise=1)[4]
    np.testing.assert_array_equal(h_mix, np.outer([up, -up, 1], [1, up, -up]))


def test_inner_precise_has_the_backward_operators_gradients():
    x, phi, alpha, _, gamma = arrays = inputs((3,), 4, 5, np.float32, 3, True)

    def forward(x, phi, alpha, bias, gamma):
        options = {"gamma": gamma, "out_flag": 1, "inner_precise": 1, **EPS}
        results = compat.npu_mhc_pre(x, phi, alpha, bias, **options)
        return results[:3], results[3:]

    results, pull, saved = jax.vjp(forward, *arrays, has_aux=True)
    exact = cases.pre(*arrays, **EPS, out_flag=1, inner_precise=1)
    for got, expected in zip((*results, *saved), exact, strict=True):
        assert_close(got, expected)
    given = *like(results), *saved, results[1], gamma, EPS["hc_eps"]
    assert_same(pull(like(results)), compat.npu_mhc_pre_backward(x, phi, alpha, *given))


def test_the_saved_results_are_differentiable_too():
    x, *rest = inputs((3,), 2, 5, np.float64)
    with jax.enable_x64():
        saved = jax.jit(lambda x: compat.npu_mhc_pre(x, *rest[:3], out_flag=1)[3:])
        results, pull = jax.vjp(saved, x)
        assert_close(*pull(like(results)), *differences(saved, x, like(results), 1))
