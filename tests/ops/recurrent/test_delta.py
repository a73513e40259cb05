from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import reference
from tests.helpers import (
    assert_near,
    both_ways,
    f64,
    in_pytorch,
    normal,
    quick_and_slow,
    torch,
    with_gradients,
)


def inputs(tokens, sequences, key_heads=2, heads=4, key_width=5, value_width=7, dtype=np.float32):
    """The five arrays and a state. The keys have length 1, as a model's do."""
    query, key = (normal(seed, (*tokens, key_heads, key_width), np.float64) for seed in (0, 1))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    value = normal(2, (*tokens, heads, value_width), dtype)
    log_decay = -abs(normal(3, (*tokens, heads), scale=0.1))
    beta = (1 / (1 + np.exp(normal(4, (*tokens, heads))))).astype(dtype)
    state = normal(5, (sequences, heads, key_width, value_width))
    return [query.astype(dtype), key.astype(dtype), value, log_decay, beta, state]


def rule(*arrays, module=npujax, **options):
    return module.gated_delta_rule(*arrays[:5], initial_state=arrays[5], **options)


def token_by_token(query, key, value, log_decay, beta, states, lengths):
    """In PyTorch, for its gradients."""
    query, key = (a.repeat_interleave(value.shape[1] // key.shape[1], 1) for a in (query, key))
    out, finals = [], []
    for state, length in zip(states, lengths, strict=True):
        for t in range(len(out), len(out) + length):
            state = state * log_decay[t].exp()[:, None, None]
            update = beta[t][:, None] * (value[t] - (key[t][:, None] @ state)[:, 0])
            state = state + key[t][:, :, None] * update[:, None]
            out.append((query[t][:, None] @ state)[:, 0] / key.shape[2] ** 0.5)
        finals.append(state)
    return torch.cat([torch.stack(out), 0 * value[len(out) :]]), torch.stack(finals)


def check_both_ways(arrays, lengths):
    grads = normal(6, arrays[2].shape, arrays[2].dtype), normal(7, arrays[5].shape)
    got = with_gradients(partial(rule, lengths=lengths), grads, *arrays)
    assert_near(got[0], rule(*arrays, module=reference, lengths=lengths), 8)
    assert_near(got, in_pytorch(partial(token_by_token, lengths=lengths), grads, *arrays), 8)


@pytest.mark.usefixtures("implementation")
def test_packed_sequences_of_several_chunks_both_ways(dtype):
    lengths = [131, 0, 1, 64]
    arrays = inputs([200], len(lengths), dtype=dtype)
    if dtype == np.float64:
        got = rule(*map(f64, arrays), lengths=lengths)
        assert_near(got, rule(*arrays, module=reference, lengths=lengths), 8)
    else:
        check_both_ways(arrays, lengths)


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.parametrize(
    ("key_width", "value_width", "lengths"),
    quick_and_slow(
        [(1, 1, (33,)), (17, 65, (31, 32, 2)), (16, 3, (0, 65)), (33, 16, (1, 1, 1))],
        (17, 65, (31, 32, 2)),
    ),
)
@pytest.mark.usefixtures("implementation")
def test_sizes_around_a_vector_and_a_chunk(key_width, value_width, lengths):
    check_both_ways(inputs([sum(lengths)], len(lengths), 1, 3, key_width, value_width), lengths)


@pytest.mark.parametrize("length", quick_and_slow([1, 70], 1))
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_batch_is_its_packed_sequences_and_may_be_continued(length):
    arrays = inputs([2, 3 + length], 2)
    out, state = rule(*arrays, module=reference)
    _, middle = rule(*(a[:, :3] for a in arrays[:5]), arrays[5])
    later = [a[:, 3:] for a in arrays[:5]]
    got = jax.jit(both_ways(rule))(*later, middle)
    assert_near(got[0], (out[:, 3:], state), 8)

    packed = [a.reshape(-1, *a.shape[2:]) for a in later]
    expected = jax.jit(both_ways(partial(rule, lengths=[length] * 2)))(*packed, middle)
    assert_near(*jax.tree.map(jnp.ravel, (got, jax.tree.map(f64, expected))), 8)


@pytest.mark.parametrize("strong", quick_and_slow([-30.0, -1e6, -np.inf], -np.inf))
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_decay_that_underflows_leaves_the_weak_ones_after_it_exact(strong):
    arrays = inputs([100], 1)
    arrays[3][[0, 5, 6, 7, 8, 40, 63, 64, 99]] = strong
    check_both_ways(arrays, [100])


@pytest.mark.usefixtures("formula_or_kernel")
def test_one_key_that_is_repeated_at_full_strength():
    """The powers of such a chunk's triangle reach 1e17, though its inverse has nothing above 1."""
    arrays = inputs([128], 1)
    arrays[1][:], arrays[3][:], arrays[4][:] = arrays[1][0], 0, 1
    assert_near(rule(*arrays, lengths=[128]), rule(*arrays, module=reference, lengths=[128]), 8)


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_nan_reaches_no_other_sequence_in_either_pass():
    arrays, others = inputs([20], 4), np.r_[:5, 12:18]
    f = jax.jit(both_ways(partial(rule, lengths=[5, 7, 6, 0])))
    grads = [np.ones_like(arrays[2]), np.ones_like(arrays[5])]
    clean = jax.block_until_ready(f(*arrays, grad=grads))  # It reads the arrays in place.
    for array in (*arrays[:5], grads[0]):
        array[5:12] = array[18:] = np.nan
    arrays[5][1] = arrays[5][3, 0, 0, 0] = grads[1][1] = np.nan
    got = f(*arrays, grad=grads)
    for dirty, expected in zip(jax.tree.leaves(got), jax.tree.leaves(clean), strict=True):
        kept = others if len(dirty) == 20 else np.array([0, 2])
        np.testing.assert_array_equal(dirty[kept], expected[kept])
        assert not dirty[18:].any()
    np.testing.assert_array_equal(got[0][1][3], arrays[5][3])  # The empty one keeps its state.


@pytest.mark.edges
@pytest.mark.usefixtures("formula_or_kernel")
def test_traced_lengths_that_do_not_fit_spoil_that_sequence_and_the_later_ones():
    arrays = inputs([9], 3)
    f = jax.jit(lambda lengths: both_ways(partial(rule, lengths=lengths))(*arrays))
    good = jax.tree.leaves(f(np.array([4, 2, 1])))
    for lengths in ([4, -1, 1], [4, 6, 0], [4, 2**31 - 1, 2**31 - 1]):
        for got, expected in zip(jax.tree.leaves(f(np.array(lengths))), good, strict=True):
            first = 4 if len(got) == 9 else 1
            np.testing.assert_array_equal(got[:first], expected[:first])
            assert np.isnan(got[first:]).all()


@pytest.mark.usefixtures("formula_or_kernel")
def test_the_scale_has_a_gradient_even_at_zero():
    arrays = inputs([1, 40], 1)
    unscaled, _ = rule(*arrays, module=reference, scale=1)
    gradient = jax.grad(lambda scale: rule(*arrays, scale=scale)[0].sum())(0.0)
    assert gradient == pytest.approx(unscaled.sum(), abs=1e-6 * abs(unscaled).sum())


@pytest.mark.parametrize(
    ("position", "array", "message"),
    [
        (0, np.ones((3, 2, 5), np.float32), r"without lengths, query must have shape \[B, L, K"),
        (1, np.ones((1, 3, 2, 4), np.float32), "key must have shape"),
        (2, np.ones((1, 3, 3, 7), np.float32), "2 heads of key must divide the 3 heads"),
        (2, np.ones((1, 3, 4, 7), np.float16), "value must have the dtype of query"),
        (3, np.ones((1, 3, 2), np.float32), "log_decay must have shape"),
        (4, np.ones((1, 3, 4), np.int32), "beta must have dtype"),
        (5, np.ones((1, 4, 7, 5), np.float32), r"initial_state must have shape \(1, 4, 5, 7\)"),
    ],
)
def test_a_bad_argument_is_named(position, array, message):
    arrays = inputs([1, 3], 1)
    arrays[position] = array
    with pytest.raises((TypeError, ValueError), match=message):
        rule(*arrays)


@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
@pytest.mark.slow
@pytest.mark.usefixtures("formula_or_kernel")
def test_the_backward_pass_of_a_models_layer_takes_under_300_mebibytes(kind):
    heads = jax.ShapeDtypeStruct((1, 2048, 32, 128), kind)
    gates = jax.ShapeDtypeStruct((1, 2048, 32), jnp.float32)
    f = both_ways(lambda *arrays: npujax.gated_delta_rule(*arrays)[0])
    compiled = jax.jit(f).lower(heads, heads, heads, gates, gates, grad=heads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 300 * 2**20
