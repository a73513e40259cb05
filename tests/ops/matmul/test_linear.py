import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from npujax import compat, linear, reference
from tests.ascend.matmul.cases import exact_gradients
from tests.helpers import NATIVE_DTYPES, SEEDS, assert_rounded_once, f64, normal

pytestmark = pytest.mark.usefixtures("one_of_each_form")


def check(lead, inner, outer, dtype, with_bias=True, seed=0):
    x, weight = normal(seed, (*lead, inner), dtype), normal(seed + 1, (outer, inner), dtype)
    arrays = [x, weight, normal(seed + 2, outer, dtype)][: 2 + with_bias]
    grad = normal(seed + 3, (*lead, outer), dtype)
    y, pull = jax.vjp(linear, *arrays)
    exact = reference.linear(*arrays), *exact_gradients(f64(grad), f64(x), f64(weight))
    sizes = [np.abs(f64(a)) for a in (grad, *arrays)]
    terms = reference.linear(*sizes[1:]), *exact_gradients(*sizes[:3])
    for got, *expected in zip((y, *pull(grad)), exact, terms, strict=False):
        assert got.dtype == dtype
        assert_rounded_once(got, *expected)


@pytest.mark.parametrize("with_bias", [True, False])
def test_every_element_and_gradient(with_bias, dtype):
    check((3, 41), 456, 79, dtype, with_bias)


@pytest.mark.parametrize(
    ("lead", "inner", "outer"), [((), 7, 3), ((2, 0), 4, 1), ((3,), 0, 2), ((2, 1, 3), 33, 0)]
)
@pytest.mark.parametrize("kind", NATIVE_DTYPES)
@settings(max_examples=5)
@given(seed=SEEDS)
def test_any_values_in_odd_shapes(lead, inner, outer, kind, seed):
    check(lead, inner, outer, kind, seed=seed)


def test_gradients_over_thousands_of_rows(dtype):
    check((5000,), 8, 4, dtype)


@pytest.mark.parametrize("kind", [jnp.bfloat16, jnp.float16])
def test_bias_gradient_is_the_float64_sum_rounded_once(kind):
    grad = (1 + normal(0, (50, 100, 6), scale=0.1)).astype(kind)
    x, weight, bias = jnp.ones((50, 100, 2), kind), jnp.ones((6, 2), kind), jnp.ones(6, kind)
    _, dweight, dbias = jax.vjp(linear, x, weight, bias)[1](grad)
    expected = f64(grad).sum((0, 1)).astype(kind)
    np.testing.assert_array_equal(dbias, expected)
    np.testing.assert_array_equal(dweight[:, 0], expected)


def test_bias_is_added_before_rounding():
    x, weight, bias = (jnp.array(a, jnp.bfloat16) for a in ([256, 1], [[1, 1]], [-256]))
    assert linear(x, weight, bias)[0] == 1


def precisions(**options):
    x = jnp.ones((2, 2))
    both_ways = jax.value_and_grad(lambda x, w: linear(x, w, **options).sum(), (0, 1))
    text = jax.jit(both_ways).trace(x, x).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 3
    return {line.partition("precision = [")[2].partition(",")[0] for line in products}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "inner", "outer"), [(769, 33, 193), (49, 1601, 600), (531, 577, 7)]
)
@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
def test_sizes_around_each_piece_and_block(tokens, inner, outer, kind):
    check((tokens,), inner, outer, kind)


def test_precision_is_true_float32_unless_the_user_chooses():
    assert precisions() == {"HIGHEST"}
    assert precisions(precision="default") == {"DEFAULT"}
    assert precisions(precision=["high", "high"]) == {"HIGH"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {"HIGH"}
        assert precisions(precision=jax.lax.Precision.HIGHEST) == {"HIGHEST"}


@pytest.mark.parametrize("kinds", [("float16", "float32"), ("bfloat16", "float16")])
def test_compat_takes_mixed_dtypes_and_a_row_as_bias(kinds):
    own, other = map(jnp.dtype, kinds)
    x, grad = normal(0, (3, 5), own), normal(1, (3, 4), own)
    weight, bias = normal(2, (4, 5), other), normal(3, (1, 4), np.float32)
    results = compat.npu_linear(x, weight, bias), *compat.npu_linear_backward(grad, x, weight)
    exact = f64(x) @ f64(weight).T + bias, f64(grad) @ f64(weight), f64(grad).T @ f64(x)
    assert [result.dtype for result in results] == [own, own, other]
    for got, expected in zip(results, exact, strict=True):
        assert_rounded_once(got, expected, 5)
