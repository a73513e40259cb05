from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import npujax
from npujax import compat, reference
from tests.helpers import (
    around,
    assert_near,
    assert_rounded_once,
    f64,
    in_pytorch,
    normal,
    quick_and_slow,
    with_gradients,
)


def torch_rotary(x, cos, sin, interleaved):
    """As a product with the matrix that turns."""
    quarter, identity = torch.tensor([[0.0, 1], [-1, 0]]), torch.eye(x.shape[-1] // 2)
    turn = torch.kron(identity, quarter) if interleaved else torch.kron(quarter, identity)
    return x * cos + x @ turn.double() * sin


def check(shape, table, interleaved, dtype=np.float32, table_dtype=np.float32):
    grad, x = normal(0, shape, dtype), normal(1, shape, dtype)
    arrays = x, normal(2, table, table_dtype), normal(3, table, table_dtype)
    got = with_gradients(partial(npujax.rotary_mul, interleaved=interleaved), grad, *arrays)
    exact = in_pytorch(partial(torch_rotary, interleaved=interleaved), grad, *arrays)
    assert [a.dtype for a in got] == [dtype, dtype, table_dtype, table_dtype]
    assert_near(got, exact, 2)
    assert_near(reference.rotary_mul(*arrays, interleaved=interleaved), exact[0])


@pytest.mark.parametrize(
    ("mode", "turned"), [("half", [-3, -4, 1, 2]), ("interleave", [-2, 1, -4, 3])]
)
def test_the_worked_values(mode, turned):
    assert (
        compat.npu_rotary_mul(jnp.arange(1.0, 5), jnp.zeros(4), jnp.ones(4), mode).tolist()
        == turned
    )


@pytest.mark.edges
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.usefixtures("implementation")
def test_any_values_and_their_gradients(interleaved, dtype):
    check((2, 3, 4, 38), (1, 3, 1, 38), interleaved, dtype, dtype if interleaved else np.float32)


@pytest.mark.parametrize(
    "table",
    quick_and_slow([[a, b, c, 6] for a in (1, 2) for b in (1, 3) for c in (1, 4)], [2, 1, 4, 6]),
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_each_way_to_share_the_tables(table):
    check((2, 3, 4, 6), table, False)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("half", around(2, 8, 16))
@pytest.mark.usefixtures("each_kernel")
def test_sizes_around_each_vector_and_chunk(half, interleaved):
    check((700, 7, 2 * half), (700, 1, 2 * half), interleaved)


@pytest.mark.usefixtures("formula_or_kernel")
def test_only_ascends_form_rounds_the_tables():
    x, cos, sin = normal(0, (9, 32), jnp.bfloat16), normal(1, (9, 32)), normal(2, (9, 32))
    rounded = reference.rotary_mul(x, cos.astype(x.dtype), sin.astype(x.dtype))
    terms = np.abs(f64(x)).max() * 4
    assert_rounded_once(jax.jit(compat.npu_rotary_mul)(x, cos, sin), rounded, terms)
    assert_rounded_once(npujax.rotary_mul(x, cos, sin), reference.rotary_mul(x, cos, sin), terms)


def test_what_is_refused():
    arrays = [jnp.ones(2)] * 3
    with pytest.raises(NotImplementedError, match="rotate"):
        compat.npu_rotary_mul(*arrays, rotate=jnp.eye(2))
    message = "^The rotary_mode of npu_rotary_mul should be half or interleave, but got quarter"
    with pytest.raises(ValueError, match=message):
        compat.npu_rotary_mul(*arrays, "quarter")
