import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax import compat, reference
from tests.helpers import assert_near, normal


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("alternates", [False, True])
def test_sections(interleaved, alternates):
    positions = np.random.default_rng(0).integers(9, size=(3, 5))
    arrays = normal(0, (5, 2, 17), jnp.bfloat16), positions, normal(1, (9, 14))
    options = {"sections": [3, 2, 2], "interleaved": interleaved, "alternate_sections": alternates}
    expected = reference.rotary_embedding(*arrays, **options)
    assert_near(npujax.rotary_embedding(*arrays, **options), expected)


@pytest.mark.parametrize(
    ("alternates", "sources"), [(False, [0, 0, 0, 1, 2]), (True, [0, 1, 2, 0, 0])]
)
def test_which_position_each_angle_reads(alternates, sources):
    table = np.float32([[row] * 5 + [0] * 5 for row in range(3)])
    options = {"sections": (3, 1, 1), "alternate_sections": alternates}
    got = npujax.rotary_embedding(np.ones((1, 1, 10)), [[0], [1], [2]], table, **options)
    assert_array_equal(got.ravel(), sources * 2)


@pytest.mark.parametrize("position", [-1, 2])
def test_a_position_outside_the_table_is_an_error_or_if_traced_nan(position):
    arrays = np.ones((1, 1, 3)), np.array([position]), np.ones((2, 2))
    with pytest.raises(IndexError, match=f"positions holds {position}, but table has 2 rows"):
        npujax.rotary_embedding(*arrays)
    assert_array_equal(jax.jit(npujax.rotary_embedding)(*arrays).ravel(), [np.nan, np.nan, 1])


def test_a_traced_row_past_one_sequences_cache_does_not_reach_the_next():
    ones = np.ones((2, 1, 1, 2), np.float32)
    inputs = np.ones((2, 1, 1, 3), np.float32), np.ones(1, np.float32), ones, 0 * ones
    caches = jnp.zeros((2, 1, 2, 2)), jnp.zeros((2, 1, 2, 1))
    write = jax.jit(lambda index: compat.npu_kv_rmsnorm_rope_cache(*inputs, index, *caches)[0])
    assert_array_equal(write(np.array([[2], [1]]))[:, 0, :, 0], [[0, 0], [0, 1]])


def test_the_layout_bsh_is_bsnd():
    query, cos = np.float32([[[[1, 2]]]]), np.zeros((1, 1, 1, 2), np.float32)
    compat.npu_apply_rotary_pos_emb(query, query.copy(), cos, cos + 1, "BSH")
    assert_array_equal(query.ravel(), [-2, 1])
