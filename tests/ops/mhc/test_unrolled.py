"""Sinkhorn's form for accelerators."""

from functools import partial

import jax
import pytest

import npujax
from npujax import reference
from npujax._dispatch import switch
from tests.helpers import assert_near, differences, normal, with_gradients


@pytest.mark.parametrize(("num_iters", "has_loop"), [(1, False), (5, False), (33, True)])
def test_a_short_iteration_has_no_loop_and_the_same_results(num_iters, has_loop):
    x, grad = normal(0, (5, 3, 3)), normal(1, (5, 3, 3))
    both_ways = partial(with_gradients, partial(npujax.mhc_sinkhorn, num_iters=num_iters))
    with switch.choosing(switch.Choice(as_platform="tpu")):
        assert ("while" in jax.jit(both_ways).lower(grad, x).as_text()) == has_loop
        y, dx = both_ways(grad, x)
    exact = partial(reference.mhc_sinkhorn, num_iters=num_iters)
    assert_near((y, dx), (exact(x), differences(exact, x, grad, 1)[0]), 4)
