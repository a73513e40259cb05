from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, reference
from tests.helpers import assert_near, f64, in_pytorch, normal, torch, with_gradients

ROWS, WEIGHTS = jnp.array([[1.0], [2], [3]]), jnp.array([10.0, 20, 30]).reshape(3, 1, 1)
BY_ROWS = {"split_item": 2, "group_type": 0, "group_list": np.array([2, 2, 3])}


def check(sizes, rest, inner, columns, dtype=np.float32):
    rows, groups = sum(sizes) + rest, len(sizes)
    shapes = (rows, columns), (rows, inner), (groups, inner, columns)
    grad, lhs, rhs = (normal(seed, shape, dtype) for seed, shape in enumerate(shapes))
    bias = normal(3, (groups, columns))

    def in_torch(lhs, rhs, bias):
        *parts, _ = lhs.split([*sizes, rest])
        products = [torch.addmm(*triple) for triple in zip(bias, parts, rhs, strict=True)]
        return torch.cat([*products, torch.zeros(rest, columns)])

    got = with_gradients(
        lambda a, b, c: npujax.grouped_matmul(a, b, sizes, c), grad, lhs, rhs, bias
    )
    exact = in_pytorch(in_torch, grad, lhs, rhs, bias)
    assert [a.dtype for a in got] == [dtype, dtype, dtype, np.float32]
    assert_near((*got, reference.grouped_matmul(lhs, rhs, sizes, bias)), (*exact, exact[0]), 4)


def test_the_worked_values():
    (by_rows,) = compat.npu_grouped_matmul([ROWS], [WEIGHTS], **BY_ROWS)
    assert by_rows.ravel().tolist() == [10, 20, 90]
    (summed,) = compat.npu_grouped_matmul(
        [ROWS.T], [jnp.ones((3, 1))], **BY_ROWS | {"group_type": 2}
    )
    assert summed.shape == (3, 1, 1) and summed.ravel().tolist() == [3, 0, 3]


@pytest.mark.edges
@pytest.mark.usefixtures("any_form")
def test_any_values_and_their_gradients(dtype):
    check([0, 7, 1, 0, 20, 0], 3, 19, 21, dtype)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "rest", "inner", "columns"),
    [
        ([1, 2, 3, 4, 5, 6, 7], 0, 1, 1),
        ([0, 0], 5, 3, 3),
        ([0] * 20 + [2], 0, 17, 33),
        ([47, 48, 49], 0, 16, 49),
        ([1100, 13], 900, 65, 70),
        ([100], 0, 1100, 530),
    ],
)
@pytest.mark.usefixtures("implementation")
def test_sizes_around_each_tile_and_block(sizes, rest, inner, columns):
    check(sizes, rest, inner, columns)


@pytest.mark.edges
@pytest.mark.usefixtures("implementation")
def test_an_odd_count_of_bfloat16_terms_takes_in_no_neighbour():
    lhs = jnp.ones((4, 3), jnp.bfloat16).at[3].set(jnp.nan)
    rhs = jnp.ones((2, 3, 5), jnp.bfloat16).at[1].set(jnp.nan)
    out, pull = jax.vjp(partial(npujax.grouped_matmul, group_sizes=[3, 1]), lhs, rhs)
    dlhs, drhs = pull(out)
    for got, expected in ((out[:3], 3), (dlhs[:3], 15), (drhs[0], 9)):
        np.testing.assert_array_equal(f64(got), expected)


@pytest.mark.edges
@pytest.mark.parametrize(
    ("sizes", "good_rows", "good_groups"),
    [([-5, 1, 9], 0, 0), ([2**31 - 1] * 3, 0, 0), ([0, 1, -1], 1, 2), ([1, 2, 1], 1, 1)],
)
@pytest.mark.usefixtures("any_form")
def test_traced_sizes_that_do_not_fit_give_nan_from_there_on(sizes, good_rows, good_groups):
    @jax.jit
    def run(sizes):
        def product(rows, weights, bias):
            return npujax.grouped_matmul(rows, weights, sizes, bias)

        return with_gradients(product, jnp.ones((3, 1)), ROWS, WEIGHTS, jnp.ones((3, 1)))

    expected = run(jnp.array(sizes[:good_groups] + [0] * (3 - good_groups)))
    counts = good_rows, good_rows, good_groups, good_groups
    for got, exact, count in zip(run(jnp.array(sizes)), expected, counts, strict=True):
        np.testing.assert_array_equal(got[:count], exact[:count])
        assert np.isnan(got[count:]).all()
    with pytest.raises(ValueError, match="group_sizes"):
        npujax.grouped_matmul(ROWS, WEIGHTS, sizes)


@pytest.mark.usefixtures("implementation")
def test_nan_outside_a_group_does_not_reach_it():
    lhs, rhs = ROWS.at[2].set(np.nan), WEIGHTS.at[1:].set(np.nan)
    f = partial(npujax.grouped_matmul, group_sizes=[2, 0, 0])
    results = with_gradients(f, lhs, lhs, rhs)
    assert [a.ravel().tolist() for a in results] == [[10, 20, 0], [10, 20, 0], [5, 0, 0]]


def test_new_sizes_compile_nothing(caplog):
    npujax.grouped_matmul(ROWS, WEIGHTS, [1, 1, 1])
    with jax.log_compiles():
        for sizes in ((3, 0, 0), np.array([0, 1, 1], np.uint8), [0, 0, 2]):
            npujax.grouped_matmul(ROWS, WEIGHTS, sizes)
    assert not caplog.messages


@pytest.mark.slow
def test_each_row_of_ascends_table():
    xs = [normal(0, (2, 3)), normal(1, (0, 4)), normal(2, (5, 6))]
    weights, biases = [normal(3, (x.shape[1], 7)) for x in xs], list(normal(4, (3, 7)))
    exact = [f64(x) @ w + b for x, w, b in zip(xs, weights, biases, strict=True)]
    call = partial(compat.npu_grouped_matmul, weight=weights, bias=biases)
    assert_near(call([x[None] for x in xs], group_type=-1), [y[None] for y in exact], 2)
    for ends in (None, np.array([2, 2, 7])):
        joined = call(xs, group_list=ends, split_item=3, group_type=0)
        assert_near(joined, [np.concatenate(exact)], 2)
    x, weights = normal(5, (7, 3)), list(normal(6, (3, 3, 7)))
    counts = {"group_list": np.array([2, 0, 5]), "group_list_type": 1}
    got = call([x], weight=weights, **BY_ROWS | counts)
    assert_near(got, [reference.grouped_matmul(x, weights, [2, 0, 5], biases)], 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_type": None}, ValueError, "Requires manual passing group_type"),
        ({"group_type": 1}, ValueError, "The group type must be -1, 0 or 2"),
        ({"x": []}, ValueError, "x must not be an empty"),
        ({"group_list": np.array([2, 1, 3])}, ValueError, "group_list"),
        ({"group_list": [2, 2, 3]}, NotImplementedError, "group_list"),
        ({"group_list_type": 2}, NotImplementedError, "group_list_type"),
        ({"split_item": 0}, NotImplementedError, "split_item"),
        ({"act_type": 1}, NotImplementedError, "act_type"),
        ({"x": [ROWS.astype(np.int8)]}, NotImplementedError, "x of int8"),
        ({"output_dtype": jnp.float16}, NotImplementedError, "output_dtype"),
        ({"scale": [ROWS]}, NotImplementedError, "scale"),
    ],
)
def test_what_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        compat.npu_grouped_matmul(**{"x": [ROWS], "weight": [WEIGHTS], **BY_ROWS, **changes})
