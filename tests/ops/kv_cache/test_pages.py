import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax import compat, reference
from tests.helpers import bits, f64, normal, temporaries

KINDS = [np.float32, jnp.bfloat16, jnp.float8_e4m3fn, np.int8, np.uint16, np.complex64, bool]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("formula_or_kernel")
def test_any_dtype_is_copied_bit_for_bit(kind):
    def random(seed, *shape):
        size = np.dtype(kind).itemsize * np.prod(shape)
        most = 2 if kind is bool else 256  # Every pattern, and so NaNs and subnormal numbers.
        return (
            np.random.default_rng(seed)
            .integers(most, size=size, dtype=np.uint8)
            .view(kind)
            .reshape(shape)
        )

    pages, rows = random(0, 3, 2, 2, 64), random(1, 3, 2, 64)
    expected = pages.copy()
    expected[2, 1], expected[0, 0] = rows[0], rows[2]
    written = npujax.write_pages(pages, rows, [5, -1, 0])
    assert_array_equal(bits(written), bits(expected))
    read = npujax.read_pages(written, [[2, 0]], [3], size=3)
    assert_array_equal(bits(read), bits(np.stack([pages[2, 0], rows[0], rows[2]])))


@pytest.mark.edges
@pytest.mark.usefixtures("implementation")
def test_traced_slots_outside_the_cache_are_skipped():
    pages, rows = normal(0, (3, 2, 1, 5)), normal(1, (6, 1, 5))
    slots = np.array([6, -2, 2**31 - 1, -(2**31), 3, 2**20], np.int32)
    got = jax.jit(npujax.write_pages)(pages, rows, slots)
    assert_array_equal(got, reference.write_pages(pages, rows[4:5], [3]))


@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16, jnp.float8_e4m3fn, np.int8])
@pytest.mark.parametrize(
    ("table", "lengths", "first_page", "expected"),
    [
        ([[1, 2], [-1, 0]], [3, 3], [0, 0], [3, 4, -1, -1, -1, 1, 0]),
        ([[1, 0], [0, 1]], [5, 1], [0, 0], [-1, -1, -1, -1, -1, 1, 0]),
        ([[1, 0], [0, 1]], [3, 1], [1, -1], [-1, -1, -1, -1, 0, 0, 0]),
        ([[1, 0], [0, 1]], [1, -4], [0, 0], [3, -1, -1, -1, -1, -1, -1]),
        ([[1, 0], [0, 1]], [4, 4], [0, 0], [3, 4, 1, 2, -1, -1, -1]),
    ],
)
def test_traced_pages_and_lengths_that_do_not_fit_spoil_their_rows(
    table, lengths, first_page, expected, kind
):
    pages = np.arange(1, 5).astype(kind).reshape(2, 2, 1, 1)
    read = jax.jit(npujax.read_pages, static_argnames="size")
    got = read(pages, np.array(table), np.array(lengths), first_page=np.array(first_page), size=7)
    spoiled = -1 if kind == np.int8 else np.nan
    assert_array_equal(np.float32(got).ravel(), [spoiled if n == -1 else n for n in expected])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: npujax.write_pages(p, p[0], [0, 4]), IndexError, "slots holds 4"),
        (lambda p: npujax.write_pages(p, p[0], [0, 2**32]), IndexError, "slots holds 4294967296"),
        (lambda p: npujax.read_pages(p, [[0, 2]], [3], size=3), IndexError, "page_table holds 2"),
        (lambda p: npujax.read_pages(p, [[0]], [3], size=3), ValueError, "lengths holds 3"),
        (lambda p: npujax.read_pages(p, [[0]], [2], size=1), ValueError, "lengths must total"),
        (
            lambda p: npujax.read_pages(p, [[0]], [1], size=1, first_page=[1]),
            ValueError,
            "pages that are skipped",
        ),
    ],
)
def test_concrete_ones_are_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(np.zeros((2, 2, 1, 1), np.float32))


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_donated_cache_is_not_copied():
    pages = jax.ShapeDtypeStruct((4096, 16, 2, 64), jnp.float32)
    arrays = pages, normal(0, (3, 2, 64)), np.arange(3)
    assert temporaries(npujax.write_pages, *arrays, donate_argnums=0) < 0.01


@pytest.mark.usefixtures("widest_kernel")
def test_nor_is_a_ref_or_a_numpy_view():
    rows = normal(0, (2, 2, 64), jnp.bfloat16)
    refs = [jax.new_ref(jnp.zeros((4096, 16, 2, 64), jnp.bfloat16)) for _ in range(2)]
    before = [ref.unsafe_buffer_pointer() for ref in refs]
    compat._npu_reshape_and_cache(rows, -rows, *refs, [17, -1])
    assert [ref.unsafe_buffer_pointer() for ref in refs] == before
    assert_array_equal(f64(refs[1][1, 1]), -f64(rows[0]))

    both = np.zeros((4096, 2, 16, 2, 64), jnp.bfloat16)
    tracemalloc.start()
    compat._npu_reshape_and_cache(rows, -rows, both[:, 0], both[:, 1], [17, -1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.01 * both.nbytes
    assert_array_equal(f64(both[1, :, 1]), [f64(rows[0]), -f64(rows[0])])
    assert np.count_nonzero(bits(both)) == 2 * rows[0].size


def test_a_value_that_is_refused_leaves_the_keys_unwritten():
    keys, values = np.zeros((2, 2, 2, 1, 1), np.float32)
    row = np.ones((1, 1, 1), np.float32)
    with pytest.raises(IndexError, match="slot_indices holds 3, but value_cache has 2 slots"):
        compat._npu_reshape_and_cache(row, row, keys, values[:1], [3])
    with pytest.raises(IndexError, match="indices holds 2, but axis 1 of self has size 2"):
        compat.npu_scatter_nd_update_(keys, [[0, 0], [0, 2]], np.ones((2, 1, 1), np.float32))
    assert not keys.any()


def test_a_traced_index_past_one_axis_does_not_reach_the_next_row():
    update = jax.jit(compat.npu_scatter_nd_update)
    got = update(np.zeros((2, 2), np.int8), np.array([[0, 2], [1, 1]]), np.int8([5, 6]))
    assert_array_equal(got, [[0, 0], [0, 6]])


def test_a_page_that_many_sequences_share_sums_their_gradients_in_float32():
    def total(pages):
        return npujax.read_pages(pages, [[0]] * 1024, [1] * 1024, size=1024).astype(float).sum()

    assert jax.grad(total)(jnp.ones((1, 1, 1, 1), jnp.bfloat16)).item() == 1024
