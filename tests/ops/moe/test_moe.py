import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import npujax
from npujax import compat, reference
from tests.helpers import around, assert_near, bits, f64, in_pytorch, normal, with_gradients

TOKENS, IDS = jnp.array([[10.0], [20], [30]]), [[2, 0], [1, 2], [0, 1]]


def integers(most, *shape):
    return np.random.default_rng(most).integers(most, size=shape)


def check(tokens, k, width, dtype=np.float32, experts=5):
    x, grad = normal(0, (tokens, width), dtype), normal(1, (tokens * k, width), dtype)
    ids = integers(experts + 2, tokens, k)
    order = torch.tensor(ids).flatten().argsort(stable=True)
    got, exact = npujax.moe_permute(x, ids, experts), reference.moe_permute(x, ids, experts)
    counts = torch.tensor(ids).flatten().bincount(minlength=experts)[:experts]
    for results in (got, exact):
        np.testing.assert_array_equal(f64(results[0]), f64(x)[order // k])
        np.testing.assert_array_equal(results[1], order.argsort().reshape(tokens, k))
        np.testing.assert_array_equal(results[2], counts)
    got = with_gradients(lambda x: npujax.moe_permute(x, ids, experts)[0], grad, x)
    assert_near(got, in_pytorch(lambda x: x[order // k], grad, x), 2)

    # Some rows are named twice, some never, and some positions are past the end.
    positions, probs = integers(len(grad) + 3, tokens, k), normal(2, (tokens, k))

    def in_torch(rows, probs):
        padded = torch.nn.functional.pad(rows, (0, 0, 0, 3))
        return (padded[positions] * probs[..., None]).sum(1)

    got = with_gradients(lambda r, p: npujax.moe_unpermute(r, positions, p), x, grad, probs)
    exact = in_pytorch(in_torch, x, grad, probs)
    assert_near((*got, reference.moe_unpermute(grad, positions, probs)), (*exact, exact[0]), 2)


def test_the_worked_values():
    permuted, indices = compat.npu_moe_token_permute(TOKENS, IDS)
    assert permuted.ravel().tolist() == [10, 30, 20, 30, 10, 20]
    assert indices.tolist() == [4, 0, 2, 5, 1, 3] and indices.dtype == np.int32
    rows, probs = jnp.arange(1.0, 7)[:, None], jnp.array([[0.75, 0.25]] * 3)
    assert compat.npu_moe_token_unpermute(rows, indices, probs).ravel().tolist() == [4, 3.75, 2.5]
    assert compat.npu_moe_token_unpermute(rows, indices).ravel().tolist() == [5, 1, 3, 6, 2, 4]


@pytest.mark.parametrize(("count", "rows"), [(0, 6), (4, 4), (-1, 5), (9, 6), (-9, 0)])
def test_num_out_tokens_cuts_only_the_rows(count, rows):
    permuted, indices = compat.npu_moe_token_permute(TOKENS, IDS, count)
    assert permuted.ravel().tolist() == [10, 30, 20, 30, 10, 20][:rows] and len(indices) == 6


@pytest.mark.edges
@pytest.mark.usefixtures("any_form")
def test_any_values_and_their_gradients(dtype):
    check(11, 3, 19, dtype)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("width", [1, *around(16)])
@pytest.mark.usefixtures("each_kernel")
def test_sizes_around_each_vector_and_byte_of_the_ids(width):
    check(3001, 2, width, experts=70_000 if width == 1 else 300)


@pytest.mark.usefixtures("any_form")
def test_copies_are_exact_and_their_sums_do_not_stall():
    tokens = jnp.array([[-0.0, np.inf, 1]], jnp.bfloat16)
    ids = jnp.zeros((1, 512), int)
    permuted, pull = jax.vjp(lambda x: npujax.moe_permute(x, ids, 1)[0], tokens)
    np.testing.assert_array_equal(bits(permuted), bits(tokens).repeat(512, 0))
    assert pull(jnp.ones_like(permuted))[0].tolist() == [[512] * 3]


@pytest.mark.edges
@pytest.mark.usefixtures("any_form")
def test_a_traced_integer_past_the_end_is_dropped_and_a_negative_one_gives_nan():
    permute = jax.jit(npujax.moe_permute, static_argnums=2)
    permuted, positions, sizes = permute(TOKENS, jnp.array([-1, 1, 2**31 - 1]), 2)
    np.testing.assert_array_equal(permuted.ravel(), [20, 30, np.nan])
    assert positions.tolist() == [-1, 0, 1] and sizes.tolist() == [0, 1]
    positions, probs = jnp.array([[-1, 0], [3, 2**31 - 1]]), jnp.array([[0, 2], [np.nan, 1]])
    out, dtokens, dprobs = jax.jit(
        lambda at: with_gradients(
            lambda x, p: npujax.moe_unpermute(x, at, p), jnp.ones((2, 1)), TOKENS, probs
        )
    )(positions)
    np.testing.assert_array_equal(out.ravel(), [np.nan, 0])
    np.testing.assert_array_equal(dtokens.ravel(), [2, 0, 0])
    np.testing.assert_array_equal(dprobs, [[np.nan, 10], [0, 0]])


def test_what_is_refused():
    with pytest.raises(ValueError, match="expert_ids must not be negative"):
        npujax.moe_permute(TOKENS, [0, -1, 0], 2)
    for f in (compat.npu_moe_token_permute, compat.npu_moe_token_unpermute):
        with pytest.raises(NotImplementedError, match="padded_mode"):
            f(TOKENS, [0, 1, 2], padded_mode=True)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.usefixtures("one_of_each_form")
def test_the_gradient_of_rows_that_are_read_once_twice_or_never(repeats):
    positions = np.array([[4, 0], [2, 9], [1, 4 if repeats else 5]])
    rows, probs, grad = normal(0, (7, 37)), normal(1, (3, 2)), normal(2, (3, 37))
    _, drows = with_gradients(lambda rows: npujax.moe_unpermute(rows, positions, probs), grad, rows)
    expected = np.zeros((10, 37))
    np.add.at(expected, positions, f64(probs)[..., None] * f64(grad)[:, None])
    assert_near(drows, expected[:7], 2)
