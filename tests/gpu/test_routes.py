"""Each route gives the operator's results: the reference's, and the formula's float64 gradients."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, reference
from npujax._dispatch import gpu, switch
from npujax._ops.attention import cudnn
from tests.case import Case
from tests.gpu.conftest import NEEDS_TOKAMAX
from tests.helpers import assert_near, f64, normal, with_gradients
from tests.ops.table import OPERATORS
from tests.ops.test_nesting import assert_as_the_formula, generated

pytestmark = pytest.mark.slow


def forms_of(f, *arrays):
    decisions = npujax.explain(partial(with_gradients, f), jax.eval_shape(f, *arrays), *arrays)
    return {decision.form for decision in decisions}


def check(form, f, exact, clean, dirty=None, dirty_rows=slice(0)):
    """`dirty` has NaN in the padding of `clean`, and the gradient gets it in its `dirty_rows`."""
    assert forms_of(f, *clean) == {form}
    expected = exact(*clean)
    grad = normal(9, expected.shape, clean[0].dtype)
    with npujax.kernels(False), jax.enable_x64():
        _, *gradients = map(np.asarray, with_gradients(f, f64(grad), *map(f64, clean)))
    grad[dirty_rows] = np.nan
    got = with_gradients(f, grad, *(dirty or clean))
    assert [a.dtype for a in got[1:]] == [a.dtype for a in clean]
    # A float32 gradient beside 16-bit inputs sums rounded terms. The float32 cases check those.
    pairs = zip(got, (expected, *gradients), strict=True)
    for result, exact_result in pairs:
        if result.dtype == clean[0].dtype:
            assert_near(result, exact_result, 8, rounded_inside=True)


def heads(*tokens, keys=None, dtype=np.float32):
    key_tokens = tokens if keys is None else (*tokens[:-1], keys)
    shapes = (*tokens, 4, 8), (*key_tokens, 2, 8), (*key_tokens, 2, 8)
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def with_nan(array, rows):
    spoiled = array.copy()
    spoiled[rows] = np.nan
    return spoiled


CAUSAL, KEYS = {"is_causal": True}, np.arange(10) % 3 > 0
LENGTHS = {"query_seq_lengths": [9, 4], "key_value_seq_lengths": [3, 10]}
# The options, the number of keys for 10 queries, and the libraries that take the call.
DENSE = {
    "plain": ({}, 14, "cuDNN tokamax"),
    "causal": (CAUSAL, 10, "cuDNN tokamax"),
    "causal, fewer keys": (CAUSAL, 6, "cuDNN tokamax"),
    "sliding": (CAUSAL | {"local_window_size": 3}, 10, "cuDNN tokamax"),
    "scaled": (CAUSAL | {"scale": 0.75}, 10, "cuDNN tokamax"),
    "a negative scale": ({"scale": -0.5}, 10, "cuDNN tokamax"),
    "both sides": ({"local_window_size": (2, 1)}, 10, "tokamax"),
    "bottom right": (CAUSAL | {"align": "bottom_right"}, 14, "tokamax"),
    "queries before every key": (CAUSAL | {"align": "bottom_right"}, 6, "tokamax"),
    "queries past every key": ({"local_window_size": (1, 0)}, 6, "tokamax"),
    "a mask of keys": (CAUSAL | {"mask": KEYS}, 10, "tokamax"),
    "a whole mask": (CAUSAL | {"mask": normal(5, (2, 1, 10, 10)) > 0}, 10, "cuDNN"),
    "a soft cap": (CAUSAL | {"logits_soft_cap": 1.5}, 10, "tokamax"),
    "each row's lengths": (CAUSAL | LENGTHS, 10, "tokamax"),
    "lengths, bottom right": (CAUSAL | LENGTHS | {"align": "bottom_right"}, 10, "tokamax"),
    "a bias": ({"bias": normal(5, (10, 10))}, 10, ""),
}


@pytest.mark.parametrize("name", DENSE)
def test_attention(name, route):
    options, keys, libraries = DENSE[name]
    form = route if route in libraries else "formula for accelerators"
    ours, exact = (partial(module.attention, **options) for module in (npujax, reference))
    check(form, ours, exact, heads(2, 10, keys=keys))


@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
def test_a_sink_a_traced_scale_and_nan_in_keys_that_no_query_sees(kind, route):
    def attend(module, query, key, value, sink, scale):
        return module.attention(query, key, value, sink=sink, scale=scale, is_causal=True)

    query, key, value = heads(10, keys=13, dtype=kind)
    numbers = [normal(3, 4), np.float32(0.5)]
    dirty = [query, with_nan(key, slice(10, None)), with_nan(value, slice(10, None)), *numbers]
    clean = [query, key, value, *numbers]
    check(route, partial(attend, npujax), partial(attend, reference), clean, dirty)


def test_nan_in_a_query_that_a_mask_hides_whole(route):
    mask = np.tile(KEYS, (10, 1)) if route == "cuDNN" else KEYS
    query, key, value = heads(10)
    ours, exact = (partial(m.attention, mask=mask, is_causal=True) for m in (npujax, reference))
    check(route, ours, exact, [query, key, value], [with_nan(query, 0), key, value], 0)


def test_lse_is_float32_and_only_its_gradient_needs_the_formula(route):
    arrays = heads(10, dtype=jnp.bfloat16)
    f = partial(npujax.attention, is_causal=True, return_residual=True)
    _, exact = reference.attention(*arrays, is_causal=True, return_residual=True)
    assert_near(f(*arrays)[1], exact, 4)
    assert forms_of(f, *arrays) == {route, "formula for accelerators"}


def test_the_tangent_of_lse_fits_the_librarys_statistics(route):
    arrays = heads(10)
    ours, exact = (partial(m.attention, return_residual=True) for m in (npujax, reference))
    after, before = (exact(*(f64(a) * (1 + t) for a in arrays)) for t in (1e-6, -1e-6))
    expected = [(a - b) / 2e-6 for a, b in zip(after, before, strict=True)]
    assert {decision.form for decision in npujax.explain(ours, *arrays)} == {route}
    assert_near(jax.jvp(ours, arrays, arrays)[1], expected, 8)


def test_dropout_is_left_to_the_formula(route):
    f = partial(npujax.attention, dropout_rate=0.5, dropout_key=jax.random.key(0))
    assert forms_of(f, *heads(10)) == {"formula for accelerators"}


def test_ascends_statistics_are_the_true_ones_and_cost_nothing_unread(route):
    arrays, triangle = heads(2, 10), ~np.tri(2048, dtype=bool)

    def f(*arrays):
        options = {"atten_mask": triangle, "sparse_mode": 2, "scale": 0.5}
        return compat.npu_fusion_attention(*arrays, 4, "BSND", **options)[:3]

    with npujax.kernels(False):
        expected = jax.tree.map(f64, f(*arrays))
    assert_near(f(*arrays), expected, 8)
    assert forms_of(lambda *arrays: f(*arrays)[0], *arrays) == {route}


@NEEDS_TOKAMAX
@pytest.mark.parametrize(
    "options",
    [
        {},
        CAUSAL,
        CAUSAL | {"local_window_size": 2},
        CAUSAL | {"key_lengths": [0, 4, 7], "align": "bottom_right"},
    ],
)
def test_packed_sequences_with_nan_in_their_padding(options, by_tokamax):
    options = options | {"query_lengths": [3, 0, 8]}
    ours, exact = (partial(m.packed_attention, **options) for m in (npujax, reference))
    clean, padding = heads(14), slice(11, None)
    check("tokamax", ours, exact, clean, [with_nan(a, padding) for a in clean], padding)


@NEEDS_TOKAMAX
@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_groups_with_nan_past_the_last(kind, has_bias, by_tokamax):
    def product(module, lhs, rhs, *bias):
        return module.grouped_matmul(lhs, rhs, [4, 0, 7], *bias)

    lhs, *weights = normal(0, (13, 8), kind), normal(1, (3, 8, 16), kind), normal(2, (3, 16))
    weights, padding = weights[: 1 + has_bias], slice(11, None)
    ours, exact = partial(product, npujax), partial(product, reference)
    check("tokamax", ours, exact, [lhs, *weights], [with_nan(lhs, padding), *weights], padding)


HEADS = {"query": "t,4,2,8", "key": "t,4,1,8", "value": "t,4,1,8", "sink": "2"}
NESTED = {
    "attention": Case(npujax.attention, None, HEADS, options=CAUSAL),
    "packed_attention": OPERATORS["packed_attention"],
    "grouped_matmul": OPERATORS["grouped_matmul"],
}


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("name", NESTED)
def test_a_generated_nesting(name, number, route):
    if route == "cuDNN" and name != "attention":
        pytest.skip("cuDNN does not take it")
    assert_as_the_formula(generated(name, NESTED[name], number))


def test_second_derivatives_are_the_formulas(route):
    arrays = heads(6)

    def total(t):
        return jnp.sum(npujax.attention(*(t * array for array in arrays), is_causal=True) ** 2)

    def exact(t):
        return np.sum(reference.attention(*(t * f64(a) for a in arrays), is_causal=True) ** 2)

    curvature = (exact(1 + 1e-4) - 2 * exact(1) + exact(1 - 1e-4)) / 1e-8
    both_ways = jax.jit(lambda t: (jax.hessian(total)(t), jax.grad(jax.grad(total))(t)))
    np.testing.assert_allclose(both_ways(1.0), curvature, rtol=1e-4)


@pytest.mark.parametrize(
    ("capability", "kind", "reasons"),
    [
        (None, jnp.bfloat16, ["cuDNN needs an NVIDIA GPU", "tokamax needs an NVIDIA GPU"]),
        (7.5, jnp.bfloat16, ["cuDNN needs an Ampere card", "tokamax is used only on Hopper"]),
        (9.0, np.float32, ["cuDNN takes only 16-bit inputs", "tokamax takes only 16-bit inputs"]),
        (
            9.0,
            jnp.bfloat16,
            ["cuDNN raised RuntimeError: cuDNN is not", "tokamax is not installed"],
        ),
    ],
)
def test_a_missing_library_or_an_older_card_falls_back(capability, kind, reasons, monkeypatch):
    def missing(*arrays, **options):
        raise RuntimeError("cuDNN is not detected.")

    monkeypatch.setattr(gpu, "compute_capability", lambda: capability)
    monkeypatch.setattr(cudnn, "attend", missing)
    monkeypatch.setitem(sys.modules, "tokamax", None)
    arrays = heads(10, dtype=kind)
    with switch.choosing(switch.Choice(as_platform="cuda")):
        (decision,) = npujax.explain(npujax.attention, *arrays)
        assert_near(npujax.attention(*arrays), reference.attention(*arrays), 8, True)
    assert decision.form == "formula for accelerators"
    assert [
        got[: len(reason)] for got, reason in zip(decision.reasons, reasons, strict=True)
    ] == reasons
