import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

import npujax
from npujax import reference
from tests.helpers import SEEDS, f64, normal, torch


@given(seed=SEEDS)
def test_any_logits_with_ties_and_options_for_each_row(seed):
    random = np.random.default_rng(seed)
    logits = normal(seed, (2, 3, 20)).round(1)
    logits[0, 0, 5:] = -np.inf
    options = {"k": random.integers(1, 25, (2, 3)), "p": random.random((2, 3), np.float32)}
    expected = reference.top_k_top_p(logits, **options)
    assert_array_equal(f64(npujax.top_k_top_p(logits, **options)), expected)


def test_the_ends_of_the_range_of_p():
    logits = np.float32([1, 3, 3, 2])
    assert_array_equal(npujax.top_k_top_p(logits, p=0), [-np.inf, -np.inf, 3, -np.inf])
    assert_array_equal(npujax.top_k_top_p(logits, p=1), logits)


@pytest.mark.slow
def test_the_reference_is_transformers():
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = normal(0, (50, 30), np.float64)
    expected = TopPLogitsWarper(0.7)(None, TopKLogitsWarper(9)(None, torch.tensor(logits)))
    assert_array_equal(reference.top_k_top_p(logits, k=9, p=0.7), expected)
