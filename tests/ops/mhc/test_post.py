import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from npujax import mhc_post, reference
from tests.ascend.mhc.cases import exact_post_gradients
from tests.conftest import KERNELS
from tests.helpers import (
    NATIVE_DTYPES,
    SEEDS,
    VECTOR_SIZES,
    around,
    assert_rounded_once,
    f64,
    normal,
    quick_and_slow,
)

pytestmark = pytest.mark.usefixtures("any_form")


def inputs(lead, n, width, dtype, coefficients=np.float32, seed=0):
    return [
        normal(seed, (*lead, n, width), dtype),
        normal(seed + 1, (*lead, n, n), coefficients),
        normal(seed + 2, (*lead, width), dtype),
        normal(seed + 3, (*lead, n), coefficients),
    ]


def exact_both_ways(grad, *arrays):
    return reference.mhc_post(*arrays), *exact_post_gradients(grad, *arrays)


def check(arrays, f=mhc_post):
    grad = normal(4, arrays[0].shape, arrays[0].dtype)
    y, pull = jax.vjp(f, *arrays)
    wide = jax.tree.map(f64, [grad, *arrays])
    exact, terms = exact_both_ways(*wide), exact_both_ways(*jax.tree.map(np.abs, wide))
    for got, like, *expected in zip((y, *pull(grad)), (grad, *arrays), exact, terms, strict=True):
        if like is None:
            assert got is None
        else:
            assert got.dtype == like.dtype
            assert_rounded_once(got, *expected)


@pytest.mark.parametrize("n", quick_and_slow([1, 4, 6, 9, 17], 4, 9))
def test_every_element_and_gradient(n, dtype):
    check(inputs((2, 5), n, 130, dtype))


@pytest.mark.edges
def test_long_streams(dtype):
    check(inputs((3,), 4, 16384, dtype))


def test_without_h_res(dtype):
    x, _, h_out, h_post = inputs((5,), 3, 20, dtype)
    check([x, None, h_out, h_post])


F32, BF16, F16 = NATIVE_DTYPES


@pytest.mark.edges
@pytest.mark.parametrize(
    ("lead", "n", "width", "kinds"),
    [
        ((), 2, 7, (F16, BF16)),
        ((2, 0), 3, 5, (BF16, F32)),
        ((2,), 5, 0, (F32, F16)),
        ((2, 1, 3), 7, 33, (BF16, F16)),
        ((4,), 8, 1, (F32, BF16)),
    ],
)
@settings(max_examples=5)
@given(seed=SEEDS)
@pytest.mark.slow
def test_any_values_in_odd_shapes_and_dtypes(lead, n, width, kinds, seed):
    check(inputs(lead, n, width, *kinds, seed))


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@pytest.mark.slow
def test_widths_around_each_vector(kind):
    for width in VECTOR_SIZES:
        check(inputs((2,), 3, width, kind))


def test_the_sum_runs_over_the_first_index():
    x = np.array([[1], [10], [100]], np.float32)
    h_res = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]], np.float32)
    y = mhc_post(x, h_res, np.zeros(1, np.float32), np.zeros(3, np.float32))
    np.testing.assert_array_equal(y, [[100], [1], [10]])


@pytest.mark.edges
@pytest.mark.slow
# At this size a kernel's chunk holds 9 tokens.
@pytest.mark.parametrize("lead", [*zip(around(9)), (3, 7)])
def test_token_counts_around_a_chunk(lead):
    check(inputs(lead, 9, 900, BF16))


# From 16 MiB, some CPUs store rows of whole cache lines past their caches.
@pytest.mark.edges
@pytest.mark.parametrize(("kind", "width"), [(F32, 528), (BF16, 1056), (F16, 1056), (BF16, 1040)])
@pytest.mark.parametrize("any_form", KERNELS[-1:], indirect=True)
@pytest.mark.slow
def test_large_results(kind, width):
    check(inputs((2700,), 3, width, kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [jax.vmap, jax.checkpoint, lambda f: lambda *a: jax.lax.map(lambda a: f(*a), a)],
    ids=["vmap", "checkpoint", "scan"],
)
def test_chunks_under_transformations(wrap):
    check(inputs((2, 40), 9, 900, jnp.bfloat16), wrap(mhc_post))


@pytest.mark.parametrize("n", [4, 9])
def test_second_derivative_in_bfloat16(n):
    x, h_res, h_out, h_post = inputs((40,), n, 900, jnp.bfloat16)
    grad, probe = normal(4, x.shape, x.dtype), normal(5, h_res.shape)

    def probed(x):
        return jnp.sum(probe * jax.vjp(mhc_post, x, h_res, h_out, h_post)[1](grad)[1])

    terms = np.abs(f64(probe)) @ np.abs(f64(grad))
    assert_rounded_once(jax.grad(probed)(x), f64(probe) @ f64(grad), terms)
