"""Soft-capping, each row's lengths, and masks that let the kernel skip keys."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import reference
from tests.helpers import assert_near, assert_same, f64, normal, quick_and_slow, with_gradients
from tests.ops.attention.test_attention import check, in_window, inputs, packed_seen
from tests.ops.table import OPERATORS


@pytest.mark.edges
@pytest.mark.usefixtures("any_form")
def test_any_cap_comes_before_the_bias_and_the_mask(dtype):
    mask = normal(7, (21, 110)) > -1
    f = partial(npujax.attention, mask=mask, logits_soft_cap=1.5)
    check(f, inputs((2,), 21, 110, dtype=dtype), mask, (4, 21, 110), cap=1.5)


@pytest.mark.parametrize("cap", [0.01, 50, 1e6])
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_cap_far_from_the_logits_loses_no_digits(cap):
    f = partial(npujax.packed_attention, query_lengths=[4, 5], logits_soft_cap=cap)
    arrays, seen = inputs((), 9, 9), packed_seen([4, 5], [4, 5], (9, 9), lambda *_: True)
    assert_near(f(*arrays), reference.attention(*arrays, mask=seen, logits_soft_cap=cap), 4)
    if cap > 1:
        check(f, arrays, seen, cap=cap)


@pytest.mark.parametrize("name", ["paged_attention", "sparse_attention"])
@pytest.mark.usefixtures("implementation")
def test_the_attentions_for_inference_take_a_cap(name):
    case = OPERATORS[name]
    arrays = case.arrays()
    exact = case.expected(*arrays, logits_soft_cap=0.5)
    assert_near(case(*arrays, logits_soft_cap=0.5), exact, 4)
    assert not np.allclose(jax.tree.leaves(exact)[0], jax.tree.leaves(case.expected(*arrays))[0])


@pytest.mark.parametrize("cap", [0, -1, np.inf, np.nan])
def test_a_cap_is_positive_and_finite(cap):
    with pytest.raises(ValueError, match="logits_soft_cap"):
        npujax.attention(*inputs((), 2, 2), logits_soft_cap=cap)


def seen_by_rows(shape, query_lengths, key_lengths, align):
    seen = np.zeros((len(query_lengths), 1, *shape), bool)
    for row, (queries, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        shift = keys - queries if align == "bottom_right" else 0
        seen[row, 0, :queries, :keys] = in_window(queries, keys, 150, 0, shift)
    return seen


SMALL, LARGE = ([5, 0, 3, 2], [7, 4, 0, 1]), ([530, 100], [200, 520])


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("query_lengths", "key_lengths"), quick_and_slow([SMALL, LARGE], SMALL))
@pytest.mark.usefixtures("one_of_each_form")
def test_any_rows_have_lengths_of_their_own(query_lengths, key_lengths, align):
    shape = max(query_lengths), max(key_lengths)
    options = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    options |= {"is_causal": True, "local_window_size": 150, "align": align}
    arrays = inputs((len(query_lengths),), *shape)
    seen = seen_by_rows(shape, query_lengths, key_lengths, align)
    check(partial(npujax.attention, **options), arrays, seen)
    assert_near(reference.attention(*arrays, **options), reference.attention(*arrays, mask=seen), 4)


def test_the_lengths_are_jaxs():
    arrays = inputs((2,), 6, 6, value_width=5)
    lengths = {"query_seq_lengths": np.int32([6, 2]), "key_value_seq_lengths": np.int32([3, 5])}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        expected = jax.nn.dot_product_attention(*arrays, **lengths)
    assert_near(npujax.attention(*arrays, **lengths), f64(expected), 4)


@pytest.mark.edges
@pytest.mark.usefixtures("implementation")
def test_a_rows_padding_may_hold_nan_and_a_traced_length_that_does_not_fit_gives_nan():
    clean = [normal(3, (3, 6, 4, 3)), *inputs((3,), 6, 6)]
    is_token = np.arange(6) < np.array([[6], [0], [4]])
    dirty = [np.where(is_token[..., None, None], array, np.nan) for array in clean]

    @jax.jit
    def run(query_lengths, key_lengths, *arrays):
        options = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
        return with_gradients(partial(npujax.attention, **options, logits_soft_cap=9), *arrays)

    lengths = jnp.array([6, 0, 4])
    expected = run(lengths, lengths, *clean)
    assert_same(run(lengths, lengths, *dirty), expected)
    assert not any(np.asarray(array)[~is_token].any() for array in expected)
    for bad in ([[7, -3, 4], lengths], [lengths, [2**31 - 1, -1, 4]]):
        got = run(*map(jnp.array, bad), *dirty)
        assert all(np.isnan(array[:2]).all() for array in got)
        assert_same([array[2] for array in got], [array[2] for array in expected])


@pytest.mark.usefixtures("one_of_each_form")
def test_nan_in_a_real_token_leaves_the_padding_zero():
    grad, (query, key, value) = normal(3, (1, 6, 4, 3)), inputs((1,), 6, 6)
    value[0, 1] = np.nan
    is_shown = np.arange(6)[:, None] != 1
    options = {"query_seq_lengths": [4], "key_value_seq_lengths": [5], "mask": is_shown}
    attend = partial(npujax.attention, **options)
    out, dquery, dkey, dvalue = map(np.asarray, with_gradients(attend, grad, query, key, value))
    assert np.isnan(out[0, [0, 2, 3]]).all()
    assert not any(a.any() for a in (out[0, [1, 4, 5]], dquery[0, [1, 4, 5]], dkey[0, 5]))
    assert not dvalue[0, 5].any()


def test_lengths_without_a_batch_and_wrong_ones():
    query, key, value = inputs((), 3, 5)
    f = partial(npujax.attention, query, key, value)
    for length in (2, [2]):
        assert_near(
            f(key_value_seq_lengths=length), reference.attention(query, key[:2], value[:2]), 4
        )
    for wrong in ([6], [-1], [1, 2], [2**32 + 1]):
        with pytest.raises(ValueError, match="key_value_seq_lengths"):
            f(key_value_seq_lengths=wrong)


@pytest.mark.edges
@pytest.mark.usefixtures("each_kernel")
def test_a_mask_that_hides_keys_around_each_end():
    begin, end = np.sort(np.random.default_rng(0).integers(231, size=(2, 4, 40, 1)), 0)
    mask = (begin <= np.arange(230)) & (np.arange(230) < end) & (normal(7, (4, 40, 230)) > -1)
    check(partial(npujax.attention, mask=mask), inputs((), 40, 230), mask)
