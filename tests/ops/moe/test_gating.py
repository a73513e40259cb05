from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

import npujax
from npujax import reference
from tests.helpers import SEEDS, assert_near, normal


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("group_score", ["max", "top2"])
@given(seed=SEEDS)
def test_any_logits_with_a_bias_that_is_below_zero(score, group_score, seed):
    options = {"score": score, "group_score": group_score, "groups": 4, "top_groups": 2}
    options |= {"bias": normal(seed, 12) - 3, "normalize": score == "sigmoid", "scale": 2.5}
    logits = normal(seed + 1, (5, 12))
    weights, ids = npujax.moe_gate(logits, 4, **options)
    exact_weights, exact_ids = reference.moe_gate(logits, 4, **options)
    assert_array_equal(ids, exact_ids)
    assert_near(weights, exact_weights)


def test_ties_go_to_the_lower_group_and_the_lower_expert():
    _, ids = npujax.moe_gate(np.float32([[0, 0, 0, 1, 1, 0, 0, 1]]), 3, groups=4, top_groups=2)
    assert_array_equal(ids, [[3, 4, 2]])


def test_the_bias_has_no_gradient():
    def total(bias):
        return npujax.moe_gate(normal(0, (3, 4)), 2, bias=bias)[0].sum()

    assert_array_equal(jax.grad(total)(normal(1, 4)), 0)


def test_k_must_fit_in_the_chosen_groups():
    with pytest.raises(ValueError, match="k must be at most the 2 experts"):
        npujax.moe_gate(normal(0, (3, 4)), 3, groups=2)


def test_experts_with_no_merit_are_still_distinct_and_within_the_chosen_group():
    bias = np.float32([-np.inf, -np.inf, -np.inf, -np.inf, 1, -np.inf])
    _, ids = npujax.moe_gate(np.zeros((1, 6)), 3, bias=bias, groups=2)
    assert_array_equal(ids, [[4, 3, 5]])


@pytest.mark.parametrize("options", [{}, {"groups": 2, "group_score": "top2"}])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_nan_shows_in_its_tokens_weights(score, options):
    logits = np.tile(np.float32([1, 0, 3, 2]), (2048, 1))
    gate = partial(npujax.moe_gate, k=2, score=score, **options)
    assert np.isnan(gate(logits, bias=np.float32([0, np.nan, 0, 0]))[0][:, 0]).all()
    logits[7, 1] = np.nan
    assert_array_equal(np.flatnonzero(np.isnan(gate(logits)[0]).any(1)), [7])


def test_so_many_experts_that_they_are_sorted():
    logits = normal(0, (3, 40)).round()
    assert_array_equal(npujax.moe_gate(logits, 30)[1], reference.moe_gate(logits, 30)[1])
