import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from npujax import mhc_post, reference
from tests.helpers import assert_rounded_once, f64, normal

pytestmark = pytest.mark.usefixtures("formulation")


def inputs(lead, n, width, dtype, coefficients=np.float32):
    return [
        normal(0, (*lead, n, width), dtype),
        normal(1, (*lead, n, n), coefficients),
        normal(2, (*lead, width), dtype),
        normal(3, (*lead, n), coefficients),
    ]


def exact_both_ways(grad, x, h_res, h_out, h_post):
    return (
        reference.mhc_post(x, h_res, h_out, h_post),
        grad if h_res is None else h_res @ grad,
        None if h_res is None else x @ grad.mT,
        (h_post[..., None] * grad).sum(-2),
        (h_out[..., None, :] * grad).sum(-1),
    )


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


@pytest.mark.parametrize("n", [1, 4, 6, 9, 17])
def test_every_element_and_gradient(n, dtype):
    check(inputs((2, 5), n, 130, dtype))


def test_long_streams(dtype):
    check(inputs((3,), 4, 16384, dtype))


def test_without_h_res(dtype):
    x, _, h_out, h_post = inputs((5,), 3, 20, dtype)
    check([x, None, h_out, h_post])


@given(
    lead=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
    n=st.integers(1, 8),
    width=st.integers(0, 40),
    kinds=st.tuples(*[st.sampled_from([jnp.float32, jnp.float16, jnp.bfloat16])] * 2),
)
def test_any_shape_and_mix_of_dtypes(lead, n, width, kinds):
    check(inputs(lead, n, width, *kinds))


def test_the_sum_runs_over_the_first_index():
    x = np.array([[1], [10], [100]], np.float32)
    h_res = np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]], np.float32)
    y = mhc_post(x, h_res, np.zeros(1, np.float32), np.zeros(3, np.float32))
    np.testing.assert_array_equal(y, [[100], [1], [10]])


# Past 8 streams the CPU's backward pass loops over tiles, which hold 32 tokens at this size.
@pytest.mark.parametrize("lead", [(32,), (33,), (64,), (101,), (3, 23)])
@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_token_counts_around_the_tile_size(lead, kind):
    check(inputs(lead, 9, 900, kind))


@pytest.mark.parametrize(
    "wrap",
    [jax.vmap, jax.checkpoint, lambda f: lambda *a: jax.lax.map(lambda a: f(*a), a)],
    ids=["vmap", "checkpoint", "scan"],
)
def test_tiles_under_transformations(wrap):
    check(inputs((2, 40), 9, 900, jnp.bfloat16), wrap(mhc_post))


@pytest.mark.parametrize("n", [4, 9])
def test_second_derivative_in_bfloat16(n):
    x, h_res, h_out, h_post = inputs((40,), n, 900, jnp.bfloat16)
    grad, probe = normal(4, x.shape, x.dtype), normal(5, h_res.shape)

    def probed(x):
        return jnp.sum(probe * jax.vjp(mhc_post, x, h_res, h_out, h_post)[1](grad)[1])

    terms = np.abs(f64(probe)) @ np.abs(f64(grad))
    assert_rounded_once(jax.grad(probed)(x), f64(probe) @ f64(grad), terms)
