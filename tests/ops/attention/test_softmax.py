from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import npujax
from npujax import compat, reference
from tests.helpers import assert_near, in_pytorch, normal, with_gradients


@pytest.mark.parametrize(
    ("hidden", "expected"), [([0, 0, 1], [0.37754, 0.62246, 0]), ([1, 1, 1], [1 / 3] * 3)]
)
def test_the_worked_values(hidden, expected):
    got = compat.npu_scaled_masked_softmax(jnp.array([1.0, 2, 3]), np.array(hidden, bool), 0.5)
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_values_and_gradients_follow_pytorch(dtype):
    grad, x = normal(0, (2, 3, 9, 9), dtype), normal(1, (2, 3, 9, 9), dtype, 3)
    options = {"mask": normal(2, (3, 1, 9)) > 0, "scale": 0.5, "is_causal": True}
    hidden = torch.tensor(~(options["mask"] & np.tri(9, dtype=bool)))
    exact = in_pytorch(lambda x: (x / 2).masked_fill(hidden, -10000).softmax(-1), grad, x)
    y, dx = with_gradients(partial(npujax.scaled_masked_softmax, **options), grad, x)
    assert_near((y, dx, reference.scaled_masked_softmax(x, **options)), (*exact, exact[0]), 4)
    assert not np.asarray(dx)[:, hidden.numpy()].any()


def test_the_fixed_triangle_replaces_the_mask():
    got = compat.npu_scaled_masked_softmax(jnp.zeros((2, 2)), np.ones((2, 2), bool), 1, True)
    assert got.tolist() == [[1, 0], [0.5, 0.5]]
    with pytest.raises(ValueError, match="fixed_triu_mask"):
        compat.npu_scaled_masked_softmax(jnp.zeros((2, 3)), np.ones((2, 3), bool), 1, True)
