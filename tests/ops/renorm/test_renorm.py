import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from npujax import embedding_renorm, reference
from tests.helpers import (
    NATIVE_DTYPES,
    SEEDS,
    VECTOR_SIZES,
    around,
    assert_rounded_once,
    bits,
    f64,
    normal,
    quick_and_slow,
)

pytestmark = pytest.mark.usefixtures("any_form")

NORMS = [2, 1, 0, 0.5, 3, 10, -1, np.inf, -np.inf]
DTYPES = ["float32", "bfloat16", "float16", "float64"]
traced = jax.jit(embedding_renorm, static_argnums=3)


def check(table, ids, max_norm, p=2.0, renorm=embedding_renorm):
    got = renorm(table, ids, max_norm, p)
    exact = reference.embedding_renorm(table, ids, max_norm, p)
    assert got.dtype == table.dtype
    # The root multiplies the sum's error by `1 / p`.
    assert_rounded_once(got, exact, np.abs(exact) / min(1, abs(p) or 1))
    kept = (exact == f64(table)).all(axis=1)
    assert_array_equal(bits(got)[kept], bits(table)[kept])
    return ~kept


def with_each_norm_and_dtype(first, second):
    """Each `(p, dtype)` gets one of the two values, so that every pair of options still meets."""
    return [
        (p, dtype, (first, second)[(i + j) % 2])
        for i, p in enumerate(NORMS)
        for j, dtype in enumerate(DTYPES)
    ]


# The counts are fewer than the table's rows, and more.
COUNTS = with_each_norm_and_dtype(12, 50)


@pytest.mark.parametrize(
    ("p", "dtype", "count"),
    quick_and_slow(COUNTS, *(row for row in COUNTS if row[0] in (2, 3))),
    indirect=["dtype"],
)
def test_every_element(p, count, dtype):
    table = normal(0, (30, 37), dtype)
    table[::2, 0] *= p != 0
    ids = np.random.default_rng(1).integers(-30, 30, (count // 2, 2))
    norms = np.unique(np.linalg.norm(f64(table)[ids.ravel()], p, axis=1))
    changed = check(table, ids, norms[len(norms) // 2 - 1 :][:2].mean(), p)
    assert 0 < changed.sum() < len(np.unique(ids % 30))


@pytest.mark.edges
@pytest.mark.parametrize("dim", [1, 70])
@given(
    seed=SEEDS,
    p=st.sampled_from(NORMS),
    power=st.integers(-15, 25),
    ids=st.lists(st.integers(-9, 8), min_size=5, max_size=5),
)
@pytest.mark.slow
def test_any_rows_and_magnitude(dim, seed, p, power, ids):
    max_norm = 0.7 * 10.0 ** min(power, 0) if p else 0.7
    check(normal(seed, (9, dim), scale=10.0**power), ids, max_norm, p)


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.parametrize(("kind", "p"), [*zip(NATIVE_DTYPES, [-np.inf, 2, 1], strict=True)])
@pytest.mark.slow
def test_widths_around_each_vector(kind, p):
    for dim in VECTOR_SIZES:
        assert list(check(normal(0, (3, dim), kind), [0, 2], 1e-3, p)) == [True, False, True]


@pytest.mark.edges
@pytest.mark.slow
# At this width a kernel's chunk holds 64 named rows, or 1024 copied ones.
@pytest.mark.parametrize("count", around(64))
def test_counts_around_a_chunk(count):
    ids = np.random.default_rng(0).permutation(960 + count)[:count]
    assert check(normal(0, (960 + count, 1024), jnp.bfloat16), ids, 1).sum() == count


@pytest.mark.parametrize(
    ("row", "max_norm", "p", "expected"),
    [
        ([3, 4], 1, 2, [0.6, 0.8]),
        ([3, 4], 1, np.inf, [0.75, 1]),
        ([3, 4], 1, -np.inf, [1, 1.3333]),
        ([3, 4], 1, -1, [1.75, 2.3333]),
        ([3, 4], 1, 0.5, [0.21539, 0.28719]),
        ([3, 4], 0.2, 0, [0.3, 0.4]),
        ([3, 4], 0, 2, [0, 0]),
        ([3, 4], 1, 1e9, [0.75, 1]),
        ([0, 4], 1, -1, [0, 4]),
        ([0, 0], 0, 3, [0, 0]),
        ([1e5, 1e5], 1, 10, [0.93303, 0.93303]),
        ([1e30, 1e30], 1, 2, [0.70711, 0.70711]),
        ([1e30, 1e30], 1e-20, 2, [0.70711e-20, 0.70711e-20]),
        ([3e8, 4e8], 1e-30, 2, [0.6e-30, 0.8e-30]),
        ([3e38, 3e38], 1, 2, [0.70711, 0.70711]),
        ([3e38, 3e38], 1, 1, [0.5, 0.5]),
        ([3e38, 3e38], 1, 3, [0.7937, 0.7937]),
        ([3e38, 3e38], np.inf, 2, [3e38, 3e38]),
        ([1e-30, 1e-30], 0, 2, [0, 0]),
    ],
)
def test_known_rows(row, max_norm, p, expected):
    got = embedding_renorm(np.array([row], np.float32), [0], max_norm, p)
    np.testing.assert_allclose(got[0], expected, rtol=3e-5)


def test_a_row_exactly_at_the_limit_is_kept():
    for row, norm in [([5, 12], 13), ([20, 21], 29), ([9, 40], 41)]:
        table = np.array([row], np.float32) / 1024
        assert_array_equal(embedding_renorm(table, [0], norm / 1024), table)


@pytest.mark.parametrize("ids", [[0, 0], [0, -4], [-4, 0, 0, -4, 0]])
@pytest.mark.parametrize("renorm", [embedding_renorm, traced])
def test_a_row_named_twice_is_scaled_once(ids, renorm):
    # The count of nonzeros survives scaling, so a second scaling would show.
    got = renorm(np.full((4, 2), 8, np.float32), ids, 1, 0)
    assert_rounded_once(got, np.array([[4.0, 4], [8, 8], [8, 8], [8, 8]]))


@pytest.mark.parametrize(
    ("p", "dtype", "ids"), with_each_norm_and_dtype([0, 1], [0, 1, 1, 1]), indirect=["dtype"]
)
@pytest.mark.slow
def test_nan_rows_and_unnamed_rows_keep_their_bits(p, ids, dtype, any_form):
    table = np.full((3, 300), 5, dtype)
    table[0, 7] = table[2, 0] = np.nan
    # On a CPU, which never gets that form, old releases' scatter converts a bfloat16 table.
    if (any_form, jax.default_backend(), dtype) != ("accelerator", "cpu", jnp.bfloat16):
        bits(table)[[0, 2], [7, 0]] |= 5  # a payload
    bits(table)[[0, 2], 1] = 1  # a subnormal
    table[2, 2] = -0.0
    got = embedding_renorm(table, ids, 1e-3, p)
    assert_array_equal(bits(got)[::2], bits(table)[::2])
    assert np.all(f64(got[1]) < 5)


@pytest.mark.edges
@pytest.mark.parametrize("index", [np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.int64])
@pytest.mark.parametrize("renorm", [embedding_renorm, traced])
@pytest.mark.slow
def test_narrow_indices_reach_every_row(index, renorm):
    rows, info = 70_000, np.iinfo(index)
    ids = np.array([max(info.min, -rows), min(info.max, rows - 1), -1 if info.min else 1], index)
    changed = check(np.full((rows, 1), 2, np.float32), jnp.asarray(ids), 1, renorm=renorm)
    assert changed.sum() == len({int(i) % rows for i in ids})


@pytest.mark.edges
@pytest.mark.parametrize(
    "ids",
    [
        np.array([3, -4, 2**31 - 1, -(2**31), 1], np.int32),
        np.array([2**32 - 1, 1], np.uint32),
        np.array([2**32, -(2**32), 1], np.int64),
        np.array([2**64 - 1, 1], np.uint64),
    ],
    ids=lambda ids: ids.dtype.name,
)
def test_a_traced_index_out_of_range_lands_nowhere(ids):
    with jax.enable_x64(ids.itemsize == 8):
        got = traced(np.full((3, 1), 2, np.float32), ids, 1, 2)
    assert_rounded_once(got, np.array([[2.0], [1], [2]]))


@pytest.mark.parametrize("ids", [1, np.int64(1), [1], (1,), [[1], [-2]], range(1, 2), [np.int8(1)]])
def test_spellings_of_indices(ids):
    got = embedding_renorm(np.full((3, 1), 2, np.float32), ids, 1)
    assert_rounded_once(got, np.array([[2.0], [1], [2]]))


def test_the_gradient_passes_through(dtype):
    table, grad = normal(0, (5, 3), dtype, scale=9), normal(1, (5, 3), dtype)
    y, pull = jax.vjp(lambda w, limit: embedding_renorm(w, [0, 2], limit), table, 1.0)
    assert_array_equal(bits(y), bits(embedding_renorm(table, [0, 2], 1.0)))
    assert_array_equal(bits(pull(grad)[0]), bits(grad))
    assert pull(grad)[1] == 0
    tangent = jax.jvp(lambda w: embedding_renorm(w, [0], 1), (table,), (grad,))[1]
    assert_array_equal(bits(tangent), bits(grad))
