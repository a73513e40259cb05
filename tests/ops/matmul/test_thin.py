"""The kernel for a few rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import reference
from tests.helpers import NATIVE_DTYPES, assert_near, bits, normal, quick_and_slow, temporaries

SIZES = [
    (1, 1, 1),
    (1, 15, 5),
    (2, 33, 13),
    (3, 64, 50),
    (4, 47, 7),
    (5, 576, 250),
    (31, 130, 1100),
]


@pytest.mark.edges
@pytest.mark.parametrize(("rows", "inner", "columns"), quick_and_slow(SIZES, (5, 576, 250)))
@pytest.mark.usefixtures("each_kernel")
def test_sizes_around_each_tile(rows, inner, columns):
    shapes = (rows, inner), (columns, inner), columns
    for kind in NATIVE_DTYPES:
        x, weight, bias = (normal(seed, shape, kind) for seed, shape in enumerate(shapes))
        got = npujax.linear(x, weight, bias)
        assert_near(got, reference.linear(x, weight, bias), 4)
        # So a sequence's tokens do not depend on which others are in its batch.
        np.testing.assert_array_equal(bits(npujax.linear(x[-1:], weight, bias)), bits(got[-1:]))


@pytest.mark.usefixtures("default_choice")
def test_one_row_does_not_widen_the_weight():
    arrays = (jax.ShapeDtypeStruct((rows, 2048), jnp.bfloat16) for rows in (1, 8192))
    assert temporaries(npujax.linear, *arrays) < 0.01
