from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_array_equal

import npujax
from npujax import compat, reference
from tests.helpers import SEEDS, VECTOR_SIZES, assert_near, bits, f64, normal, quick_and_slow, torch

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def int8(seed, *shape):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def assert_quantizes_as_the_reference(x, dtype, **options):
    got, expected = (module.quantize(x, dtype, **options) for module in (npujax, reference))
    for a, b in zip(got, expected, strict=True):
        assert_array_equal(f64(a), f64(b), strict=True)


@pytest.mark.parametrize("target", [np.int8, E4M3, E5M2])
@pytest.mark.parametrize("rule", ["max", "floor", "ceil"])
@given(seed=SEEDS)
def test_any_values_in_blocks_of_which_the_last_is_short(target, rule, seed):
    x = normal(seed, (5, 7, 3)) * np.float32(10.0) ** normal(seed + 1, (5, 1, 1), scale=4)
    x[0] = 0
    assert_quantizes_as_the_reference(x, target, block=(1, 3, None), scale_rule=rule)


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.parametrize("width", quick_and_slow(VECTOR_SIZES[::2], 33))
@pytest.mark.usefixtures("implementation")
def test_quantizing_rows_of_widths_around_each_vector(width):
    for kind in (np.float32, jnp.bfloat16):
        assert_quantizes_as_the_reference(normal(0, (3, width), kind), np.int8, block=(1, None))


@pytest.mark.usefixtures("implementation")
def test_ties_zeros_and_values_that_are_not_finite():
    x = np.array([[127, 0.5, 1.5, -2.5], [0] * 4, [1, np.inf, 2, 3], [np.nan, 1, 2, 3]], np.float32)
    q, scale = npujax.quantize(x, np.int8, block=(1, None))
    assert_array_equal(q, [[127, 0, 2, -2], *[[0] * 4] * 3])
    assert_array_equal(scale.ravel(), [1, 0, np.inf, np.nan])


@pytest.mark.parametrize(("target", "clamped"), [(np.int8, [127, -128]), (E4M3, [448, -448])])
def test_a_given_scale_that_is_too_small_clamps(target, clamped):
    x = np.array([1e9, -np.inf], np.float32)
    q, _ = npujax.quantize(x, target, block=[None], scale=np.ones(1))
    assert_array_equal(f64(q), clamped)


@pytest.mark.parametrize("target", [E4M3, E5M2])
def test_the_references_float8_is_pytorchs(target):
    x = normal(0, 4096) * np.float32(2.0) ** np.linspace(-20, 6, 4096, dtype=np.float32)
    q, _ = reference.quantize(x, target, block=[None], scale=[1])
    expected = torch.tensor(x).to(getattr(torch, target.__name__)).view(torch.uint8)
    assert_array_equal(bits(q), expected)


@pytest.mark.parametrize("group_sizes", [None, [2, 1]])
@pytest.mark.usefixtures("implementation")
def test_int8_sums_are_exact_where_float32_is_not(group_sizes):
    matrices = () if group_sizes is None else (2,)
    lhs, rhs = np.full((3, 2051), 127, np.int8), np.full((*matrices, 2051, 2), -127, np.int8)
    got = npujax.quantized_matmul(lhs, rhs, None, None, dtype=np.int32, group_sizes=group_sizes)
    assert got.dtype == np.int32 and (got == -2051 * 127**2).all()


@pytest.mark.parametrize("types", [(np.int8, np.int8), (E4M3, E5M2)])
@pytest.mark.parametrize("blocks", [((1, None), (1, None, 1)), ((2, 4), (1, 4, 3))])
@pytest.mark.parametrize("group_sizes", [None, [2, 0, 2]])
@pytest.mark.slow
def test_the_product_of_what_quantize_gives(types, blocks, group_sizes):
    lhs, lhs_scale = npujax.quantize(normal(0, (5, 10)), types[0], block=blocks[0])
    rhs, rhs_scale = npujax.quantize(normal(1, (3, 10, 7)), types[1], block=blocks[1])
    arrays = lhs, rhs, lhs_scale, rhs_scale, normal(2, 7 if group_sizes is None else (3, 7))
    options = {"lhs_block": blocks[0], "rhs_block": blocks[1], "group_sizes": group_sizes}
    got = npujax.quantized_matmul(*arrays, dtype=jnp.bfloat16, **options)
    assert got.dtype == jnp.bfloat16
    assert_near(got, reference.quantized_matmul(*arrays, **options), 4)


SIZES = [(1, 1, 1), (1, 7, 33), (2, 5, 64), (3, 9, 17), (4, 130, 600), (5, 3, 8200), (9, 1030, 515)]
SIZES += [(25, 1030, 515), (70, 33, 32)]


@pytest.mark.edges
@pytest.mark.parametrize(("rows", "inner", "columns"), quick_and_slow(SIZES, (4, 130, 600)))
@pytest.mark.usefixtures("implementation")
def test_an_int8_weight_of_sizes_around_each_tile_and_slab(rows, inner, columns):
    arrays = int8(1, inner, columns), None, normal(2, (1, columns)), normal(3, columns)
    for kind in (np.float32, jnp.bfloat16):
        x = normal(0, (rows, inner), kind)
        got = npujax.quantized_matmul(x, *arrays, dtype=kind)
        assert_near(got, reference.quantized_matmul(x, *arrays), 4)
    arrays = int8(0, rows, inner), arrays[0], normal(4, (rows, 1)), *arrays[2:]
    got = npujax.quantized_matmul(*arrays, dtype=np.float32)
    assert_near(got, reference.quantized_matmul(*arrays))


@pytest.mark.usefixtures("formula_or_kernel")
def test_an_infinite_input_is_not_multiplied_by_padding():
    x = np.array([[np.inf, 1, 1, 1, 1]], np.float32)
    got = npujax.quantized_matmul(x, np.ones((5, 1), np.int8), None, None, dtype=np.float32)
    assert got.item() == np.inf


def test_only_a_scale_has_a_gradient():
    def restored(x):
        q, scale = npujax.quantize(x, np.int8, block=[None])
        return (q.astype(np.float32) * scale).sum()

    assert_near(jax.grad(restored)(np.float32([254, 6])), np.array([130 / 127, 0]))


@pytest.mark.usefixtures("formula_or_kernel")
def test_every_tie_goes_to_the_even_side_whatever_the_scale():
    scales = np.arange(1, 200, dtype=np.float32)[:, None]
    ratios = np.append(np.arange(127, dtype=np.float32) + 0.5, np.float32(127))
    q, found = npujax.quantize(scales * ratios, np.int8, block=(1, None))
    assert_array_equal(found, scales)
    assert_array_equal(q, np.broadcast_to(np.rint(ratios), q.shape))


@pytest.mark.parametrize("kind", [jnp.int8, jnp.float8_e4m3fn])
@pytest.mark.parametrize("block", [(None, 1), (1, None), (None, None), (32, 32)])
@pytest.mark.usefixtures("formula_or_kernel")
def test_one_nan_among_many_values_spoils_its_blocks_scale(block, kind):
    x = np.ones((128, 128), np.float32)
    x[40, 70] = np.nan
    rule = "max" if kind == jnp.int8 else "ceil"
    _, scale = npujax.quantize(x, kind, block=block, scale_rule=rule)
    own = [
        0 if size is None else index // size for index, size in zip((40, 70), block, strict=True)
    ]
    assert np.argwhere(np.isnan(scale)).tolist() == [own]


@pytest.mark.edges
@pytest.mark.parametrize(
    ("rows", "inner", "columns", "group"),
    quick_and_slow(
        [(1, 1000, 70, 48), (5, 130, 8300, 16), (50, 1700, 210, 128), (25, 33, 5, 32)],
        (25, 33, 5, 32),
    ),
)
@pytest.mark.parametrize("kind", [jnp.float32, jnp.bfloat16, jnp.int8])
@pytest.mark.usefixtures("implementation")
def test_an_int8_weight_with_a_scale_for_each_group_of_inputs(rows, inner, columns, group, kind):
    x, x_scale, bias = normal(0, (rows, inner), kind), None, normal(1, columns)
    if kind == jnp.int8:
        x, x_scale = npujax.quantize(normal(0, (rows, inner)), kind, block=(1, group))
    weight, scale = npujax.quantize(normal(2, (inner, columns)), jnp.int8, block=(group, 1))
    arguments = x, weight, x_scale, scale, bias
    options = {"dtype": jnp.float32, "lhs_block": (1, group), "rhs_block": (group, 1)}
    got = npujax.quantized_matmul(*arguments, **options)
    assert_near(got, reference.quantized_matmul(*arguments, **options), 4)


@pytest.mark.edges
@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    quick_and_slow([(9, 5, 3), (50, 1031, 592), (13, 2049, 17)], (9, 5, 3)),
)
@pytest.mark.usefixtures("implementation")
def test_many_rows_of_int8_by_int8_are_exact_to_the_ends_of_its_range(rows, inner, columns):
    random = np.random.default_rng(0)
    lhs, rhs = (
        random.integers(-128, 128, shape, np.int8) for shape in ((rows, inner), (inner, columns))
    )
    lhs[0], lhs[1], rhs[:, 0], rhs[:, 1] = -128, 127, -128, 127
    got = npujax.quantized_matmul(lhs, rhs, None, None, dtype=jnp.int32)
    np.testing.assert_array_equal(got, lhs.astype(np.int64) @ rhs)


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_sum_that_int32_cannot_hold():
    lhs, rhs = np.full((1, 140_000), 127, np.int8), np.zeros((140_000, 3), np.int8)
    rhs[:, 0], rhs[:, 1], rhs[:3, 2] = 127, -128, -1
    exact = lhs.astype(np.int64) @ rhs
    product = partial(npujax.quantized_matmul, lhs_scale=None, rhs_scale=None)
    assert_array_equal(product(lhs, rhs, dtype=jnp.float32), np.float32(exact))
    assert_array_equal(
        product(lhs, rhs[None], dtype=jnp.float32, group_sizes=[1]), np.float32(exact)
    )
    assert_array_equal(product(lhs, rhs, dtype=jnp.int32), exact.clip(-(2**31), 2**31 - 1))
    ascends = compat.npu_quant_matmul(lhs, rhs, np.float32([1]), output_dtype=jnp.float32)
    assert_array_equal(ascends, np.float32(exact))


@pytest.mark.parametrize(("kind", "spoiled"), [(jnp.float32, np.nan), (jnp.int32, -1)])
def test_traced_group_sizes_that_do_not_fit(kind, spoiled):
    lhs, rhs = np.ones((4, 2), np.int8), np.ones((2, 2, 1), np.int8)
    product = jax.jit(partial(npujax.quantized_matmul, lhs, rhs, None, None, dtype=kind))
    assert_array_equal(product(group_sizes=np.array([3, 3])).ravel(), [2, 2, 2, spoiled])
