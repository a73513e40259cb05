"""`linear` and `grouped_matmul` with a `QuantizedWeight`."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax import export

import npujax
from npujax import quantize_weight, reference
from tests.helpers import (
    assert_near,
    assert_same,
    both_ways,
    f64,
    kernels_in,
    normal,
    quick_and_slow,
    with_gradients,
)


def exactly(packed):
    """From the stored bytes, in NumPy."""
    values, inputs = np.asarray(packed.values, np.int64), packed.shape[packed.input_axis]
    if packed.bits == 4:
        values = np.stack([(values + 8) % 16 - 8, values // 16], -1).reshape(*values.shape[:-1], -1)
    scales = f64(packed.scales)[..., np.arange(inputs) // packed.group_size]
    return (values[..., :inputs] * scales).swapaxes(packed.input_axis, -1)


def check_linear(rows, inputs, outputs, bits, group_size, dtype):
    packed = quantize_weight(normal(0, (outputs, inputs)), bits, group_size=group_size)
    shapes = (rows, inputs), (outputs,), (rows, outputs)
    x, bias, grad = (normal(seed, shape, dtype) for seed, shape in enumerate(shapes, 1))
    got = with_gradients(lambda x, bias: npujax.linear(x, packed, bias), grad, x, bias)
    weight = exactly(packed)
    assert all(array.dtype == dtype for array in got)
    expected = reference.linear(x, weight, bias), f64(grad) @ weight, f64(grad).sum(0)
    # In 16 bits the weight may be rounded to those first.
    assert_near(got, expected, 4, rounded_inside=np.dtype(dtype).itemsize == 2)


@pytest.mark.parametrize(("rows", "bits"), quick_and_slow([(3, 4), (3, 8), (50, 4)], (3, 4)))
@pytest.mark.usefixtures("implementation")
def test_linear_both_ways(rows, bits, dtype):
    check_linear(rows, 200, 37, bits, None, dtype)


# Rows, inputs, outputs and the size of a group.
SIZES = [
    (1, 1, 1, None),
    (2, 31, 5, 32),
    (5, 129, 13, 96),
    (31, 577, 70, 64),
    (32, 33, 17, 1000),
    (49, 1601, 210, 160),
    (4, 100, 9, 20),
]


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.parametrize("sizes", quick_and_slow([(sizes,) for sizes in SIZES], (SIZES[2],)))
@pytest.mark.parametrize(("bits", "kind"), [(4, jnp.bfloat16), (8, jnp.float32)])
@pytest.mark.usefixtures("implementation")
def test_sizes_around_a_vector_a_group_and_a_block(sizes, bits, kind):
    *shape, group_size = sizes
    check_linear(*shape, bits, group_size, kind)


@pytest.mark.edges
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16])
@pytest.mark.usefixtures("each_kernel")
def test_outliers_cost_their_neighbours_nothing_even_where_they_meet_zeros(bits, kind):
    weight, x = normal(0, (300, 256)), normal(1, (8, 256))
    outliers = [3, 4, 5, 64, 200]
    weight[:, outliers] = 0
    x[:, outliers] *= np.float32([1, 1e2, 1e3, 1e4, 1e6, 1e12, 1e20, 1e30])[:, None]
    x, packed = x.astype(kind), quantize_weight(weight, bits)
    exact = reference.linear(x, exactly(packed))
    added = np.linalg.norm(f64(npujax.linear(x, packed)) - f64(exact.astype(kind)), axis=1)
    of_the_weight = np.linalg.norm(exact - reference.linear(x, weight), axis=1)
    assert (added < of_the_weight / 4).all()


@pytest.mark.edges
@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.usefixtures("implementation")
def test_what_is_not_finite_reaches_just_its_own_row_or_column(rows):
    weight, x = normal(0, (9, 70)), normal(1, (rows, 70))
    weight[4, 0] = np.nan
    packed, f = quantize_weight(weight), jax.jit(npujax.linear)
    assert_near(f(x, packed), reference.linear(x, exactly(packed)), 4)
    x[1, 69], x[2, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_near(f(x, packed), reference.linear(x, exactly(packed)), 4)


@pytest.mark.edges
@pytest.mark.parametrize(
    ("bits", "kind"), quick_and_slow([(4, jnp.float32), (8, jnp.bfloat16)], (4, jnp.float32))
)
@pytest.mark.usefixtures("implementation")
def test_grouped_matmul_both_ways(bits, kind):
    sizes, packed = [2, 0, 40, 1], quantize_weight(normal(0, (4, 161, 19)), bits, input_axis=-2)
    x, bias, grad = normal(1, (45, 161), kind), normal(2, (4, 19)), normal(3, (45, 19), kind)
    x[43:] = np.nan
    got = with_gradients(
        lambda x, bias: npujax.grouped_matmul(x, packed, sizes, bias), grad, x, bias
    )
    weight = exactly(packed)
    dbias = [part.sum(0) for part in np.split(f64(grad), np.cumsum(sizes))[:4]]
    dx = reference.grouped_matmul(grad, weight.mT, sizes)
    expected = reference.grouped_matmul(x, weight, sizes, bias), dx, np.stack(dbias)
    assert_near(got, expected, 4, rounded_inside=kind != jnp.float32)

    spoiled = jax.jit(npujax.grouped_matmul)(x, packed, np.array([2, 0, 44, 1]))
    assert np.isfinite(f64(spoiled[:2])).all() and np.isnan(f64(spoiled[2:])).all()


def grouped(x, weight):
    return npujax.grouped_matmul(x, weight, [1, 2])


PRODUCTS = {"linear": (npujax.linear, (40, 40), -1), "grouped": (grouped, (2, 40, 40), -2)}


def total(f, x, weight):
    return jnp.sin(f(x, weight)).sum()


def stack_of_layers(f, x, weights):
    return jax.lax.scan(jax.checkpoint(lambda x, weight: (f(x, weight), None)), x, weights)[0]


def first(weights):
    return jax.tree.map(lambda leaf: leaf[0], weights)


# From a product, two inputs and two weights.
TRANSFORMED = {
    "scan": lambda f, xs, ws: jax.grad(total, 1)(partial(stack_of_layers, f), xs[0], ws),
    "vmap": lambda f, xs, ws: jax.vmap(jax.grad(partial(total, f)))(xs, ws),
    "grad of vmap": lambda f, xs, ws: jax.grad(total, 1)(jax.vmap(f, (0, None)), xs, first(ws)),
    "vmap of grad": lambda f, xs, ws: jax.vmap(jax.grad(total, 1), (None, 0, None))(
        f, xs, first(ws)
    ),
    "jvp": lambda f, xs, ws: jax.jvp(lambda x: f(x, first(ws)), [xs[0]], [xs[1]]),
    "hessian": lambda f, xs, ws: jax.hessian(lambda t: total(f, xs[0] + t * xs[1], first(ws)))(0.0),
}


@pytest.mark.parametrize("how", quick_and_slow(TRANSFORMED, "scan"))
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_transformation_gives_what_it_gives_for_the_same_floats(name, how):
    f, shape, axis = PRODUCTS[name]
    xs, weights = (
        normal(0, (2, 3, 40)),
        quantize_weight(normal(1, (2, *shape), scale=0.1), input_axis=axis),
    )
    run = jax.jit(partial(TRANSFORMED[how], f))
    assert_near(run(xs, weights), jax.tree.map(f64, run(xs, weights.dequantize())), 16)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_export_with_a_symbolic_number_of_rows_and_no_rows_at_all(name):
    f, shape, axis = PRODUCTS[name]
    packed, x = quantize_weight(normal(0, shape), input_axis=axis), normal(1, (5, 40))
    both = jax.jit(both_ways(lambda x: f(x, packed)))
    exported = export.export(both, platforms=("cpu", "cuda"))(
        Spec(export.symbolic_shape("t, 40"), x.dtype)
    )
    assert_near(exported.call(x), jax.tree.map(f64, both(x)), 4)
    if name == "linear":
        assert [array.shape for array in both(x[:0])] == [(0, 40)] * 2


@pytest.mark.usefixtures("formula_or_kernel")
def test_the_weight_has_no_gradient_and_numpys_leaves_serve():
    x, weight = normal(0, (3, 40)), normal(1, (5, 40))
    assert not jax.grad(lambda w: npujax.linear(x, quantize_weight(w)).sum())(weight).any()
    packed = quantize_weight(weight)
    assert_same(npujax.linear(x, jax.tree.map(np.asarray, packed)), npujax.linear(x, packed))


@pytest.mark.parametrize("rows", [8, 2048])
@pytest.mark.slow
@pytest.mark.usefixtures("formula_or_kernel")
def test_a_stack_of_experts_is_never_widened_whole(rows):
    stack = jax.eval_shape(
        partial(quantize_weight, input_axis=-2), Spec((128, 1024, 1536), jnp.bfloat16)
    )
    arguments = Spec((rows, 1024), jnp.bfloat16), stack, Spec((128,), jnp.int32)
    f = jax.jit(both_ways(npujax.grouped_matmul, 1))
    assert f.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 0.75 * stack.nbytes


@pytest.mark.usefixtures("widest_kernel")
def test_the_kernel_runs_unless_its_groups_do_not_fit():
    x, weight = normal(0, (1, 96)), normal(1, (4, 96))
    assert kernels_in(npujax.linear, x, quantize_weight(weight)) == {"grouped_rows"}
    assert not kernels_in(npujax.linear, x, quantize_weight(weight, group_size=48))


def test_a_weight_for_the_other_operator_or_with_other_leaves_is_refused():
    x, packed = normal(0, (3, 4)), quantize_weight(normal(1, (4, 4)))
    with pytest.raises(
        ValueError, match=r"linear needs a weight .* input_axis=-1, got one with input_axis=-2"
    ):
        npujax.linear(x, quantize_weight(normal(1, (4, 4)), input_axis=-2))
    with pytest.raises(ValueError, match=r"grouped_matmul needs a rhs .* input_axis=-2"):
        grouped(x, quantize_weight(normal(1, (2, 4, 4))))
    with pytest.raises(ValueError, match=r"weight must have shape \(4, 3\)"):
        npujax.linear(x[:, :3], packed)
    with pytest.raises(ValueError, match=r"the values of weight must have shape .*8 bits"):
        npujax.linear(x, dataclasses.replace(packed, bits=8))
    with pytest.raises(TypeError, match="must have int8 values and bfloat16 scales, got float32"):
        npujax.linear(x, jax.tree.map(lambda leaf: leaf.astype(jnp.float32), packed))
