from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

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


def gated(first, second, axis=-1):
    return lambda x: first(x.chunk(2, axis)[0]) * second(x.chunk(2, axis)[1])


def same(x):
    return x


tanh_gelu = partial(F.gelu, approximate="tanh")
FORMS = {
    "swiglu": ("swiglu", {}, gated(F.silu, same)),
    "swiglu, axis 0": ("swiglu", {"axis": 0}, gated(F.silu, same, 0)),
    "geglu": ("geglu", {}, gated(same, tanh_gelu)),
    "geglu, left": ("geglu", {"axis": 1, "activate_left": True}, gated(tanh_gelu, same, 1)),
    "geglu, erf": ("geglu", {"approximate": "none"}, gated(same, F.gelu)),
    "fast_gelu": ("fast_gelu", {}, lambda x: x * torch.sigmoid(1.702 * x)),
}


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (npujax.swiglu, [1, 2], [1.46212]),
        (npujax.geglu, [1, 2], [1.95460]),
        (partial(npujax.geglu, activate_left=True), [1, 2], [1.68238]),
        (compat.npu_gelu, [1], [0.84134]),
        (partial(compat.npu_gelu, approximate="tanh"), [1], [0.84119]),
        (compat.fast_gelu, [1, -1], [0.84580, -0.15420]),
    ],
)
def test_the_worked_values(f, x, expected):
    np.testing.assert_allclose(f(np.array(x, np.float32)), expected, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_the_references_are_pytorchs(form):
    name, options, torch_f = FORMS[form]
    x = normal(0, (4, 6, 8), np.float64, 2)
    got = getattr(reference, name)(x, **options)
    np.testing.assert_allclose(got, torch_f(torch.tensor(x)), rtol=1e-12, atol=1e-14)


@pytest.mark.edges
@pytest.mark.parametrize("form", quick_and_slow(FORMS, "swiglu", "geglu, left"))
@pytest.mark.usefixtures("implementation")
def test_any_values_and_their_gradients(form, dtype):
    name, options, torch_f = FORMS[form]
    x = normal(0, (4, 6, 70), dtype, 1.5)
    exact = getattr(reference, name)(x, **options)
    grad = normal(1, exact.shape, dtype)
    y, dx = with_gradients(partial(getattr(npujax, name), **options), grad, x)
    # The exponential multiplies its argument's error by that argument.
    assert_rounded_once(y, exact, np.abs(exact) * np.abs(f64(x)).max() ** 2)
    assert_near(dx, in_pytorch(torch_f, grad, x)[1], 2)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 2 * n) for n in around(2, 16)] + [(301, 260), (1, 70002)])
@pytest.mark.usefixtures("each_kernel")
def test_sizes_around_each_vector_and_chunk(shape):
    x, grad = normal(0, shape), normal(1, (shape[0], shape[1] // 2))
    exact = in_pytorch(FORMS["swiglu"][2], grad, x)
    assert_near(with_gradients(npujax.swiglu, grad, x), exact, 2)


@pytest.mark.parametrize(
    "f",
    [npujax.fast_gelu, compat.npu_gelu, partial(compat.npu_gelu, approximate="tanh")],
    ids=["fast", "erf", "tanh"],
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_huge_values_saturate_and_nan_stays(f):
    x = jnp.array([-3e38, -1e15, -200, 0, 200, 1e15, 3e38, np.nan])
    y, dx = with_gradients(f, jnp.ones(8), x)
    np.testing.assert_array_equal(y, jnp.maximum(x, 0))
    np.testing.assert_array_equal(dx, [0, 0, 0, 0.5, 1, 1, 1, np.nan])


@pytest.mark.parametrize(
    "call",
    [partial(compat.npu_gelu, approximate=1), partial(compat.npu_geglu, approximate="tanh")],
)
def test_each_of_ascends_operators_takes_one_spelling(call):
    with pytest.raises((TypeError, ValueError), match="approximate"):
        call(jnp.ones(2))


def clipped(gate, up):
    gate = gate.clamp(max=0.5)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.5, 0.5) + 1)


PAIRS = {
    "swiglu": ({}, lambda gate, up: F.silu(gate) * up),
    "geglu": ({}, lambda gate, up: tanh_gelu(gate) * up),
    "clipped_swiglu": ({"limit": 0.5}, clipped),
}


@pytest.mark.edges
@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.usefixtures("implementation")
def test_a_pair_around_a_batch_of_vectors(name):
    options, in_torch = PAIRS[name]
    arrays = [normal(seed, (3, 173)) for seed in range(3)]
    exact = in_pytorch(in_torch, *arrays)
    assert_near(with_gradients(lambda *x: getattr(npujax, name)(x, **options), *arrays), exact, 2)
    assert_near(getattr(npujax, name)(arrays[1:], **options), exact[0], 2)
    np.testing.assert_allclose(
        getattr(reference, name)(arrays[1:], **options), exact[0], atol=1e-12
    )


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (npujax.swiglu, {"axis": -1}),
        (npujax.geglu, {"activate_left": False}),
        (npujax.clipped_swiglu, {"interleaved": False}),
    ],
)
def test_a_pair_refuses_what_is_for_one_array(f, options):
    x = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match=f"{next(iter(options))} is only for one array"):
        f((x, x), **options)
    with pytest.raises(ValueError, match="up must have shape"):
        f((x, x[:1]))
    with pytest.raises(ValueError, match="got 3 items"):
        f((x, x, x))


def test_one_array_must_say_whether_it_is_interleaved():
    with pytest.raises(TypeError, match="interleaved is required"):
        npujax.clipped_swiglu(np.ones(4))
