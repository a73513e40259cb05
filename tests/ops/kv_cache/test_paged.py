from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import reference
from tests.helpers import (
    around,
    assert_near,
    in_pytorch,
    kernels_in,
    normal,
    quick_and_slow,
    torch,
    with_gradients,
)


def cache(lengths, page_size, heads, widths, dtype=np.float32):
    """Shuffled pages of keys and values, with NaN in each unused row, and a table with junk."""
    counts = [-(-length // page_size) for length in lengths]
    free = iter(np.random.default_rng(0).permutation(sum(counts) + 1))
    table = np.full((len(lengths), max(counts) + 1), -7, np.int32)
    is_used = np.zeros((sum(counts) + 1, page_size, 1, 1), bool)
    for row, length, count in zip(table, lengths, counts, strict=True):
        row[:count] = [next(free) for _ in range(count)]
        is_used[row[np.arange(length) // page_size], np.arange(length) % page_size] = True
    shapes = [(*is_used.shape[:2], heads, width) for width in widths]
    pages = [np.where(is_used, normal(seed, shape), np.nan) for seed, shape in enumerate(shapes)]
    return *(array.astype(dtype) for array in pages), table


def check(query, key_pages, value_pages, *where, **options):
    arguments = query, key_pages, value_pages, *where
    got = npujax.paged_attention(*arguments, return_residual=True, **options)
    assert_near(got, reference.paged_attention(*arguments, return_residual=True, **options), 8)


@pytest.mark.edges
@pytest.mark.usefixtures("implementation")
def test_lengths_around_each_piece_of_keys(dtype):
    lengths = [0, 1, *around(16, 128, 512), 1100]
    query = normal(2, (len(lengths), 6, 24), dtype)
    check(query, *cache(lengths, 5, 2, (24, 40), dtype), lengths)


@pytest.mark.usefixtures("widest_kernel")
def test_sequences_around_a_round_of_pieces():
    lengths = [130, 0, 3] * 400
    table = np.arange(len(lengths) * 2).reshape(-1, 2) % 7
    check(normal(2, (len(lengths), 2, 4)), *normal(0, (2, 7, 80, 1, 4)), table, lengths)


WIDTHS = [(1, 1), (7, 2), (8, 3), (9, 4), (16, 5), (17, 1), (31, 9), (32, 2), (33, 3), (72, 4)]


@pytest.mark.edges
@pytest.mark.kernels_only
@pytest.mark.parametrize(("width", "group"), quick_and_slow(WIDTHS, (33, 3)))
@pytest.mark.usefixtures("implementation")
def test_widths_around_each_vector(width, group):
    for kind in (np.float32, jnp.bfloat16):
        pages = cache([19, 2], 4, 2, (width, width + 1), kind)
        check(normal(2, (2, 2 * group, width), kind), *pages, [19, 2])


@pytest.mark.parametrize("query_lengths", [[3, 0, 2], [30, 0, 9]], ids=["few", "many"])
@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"local_window_size": (4, 1), "sink": normal(3, 4), "scale": 0.3}],
    ids=["causal", "window"],
)
@pytest.mark.usefixtures("formula_or_kernel")
def test_several_queries_and_padding_after_them(query_lengths, options):
    lengths = [37, 5, 1]
    query = normal(2, (sum(query_lengths) + 2, 4, 8))
    query[-2:] = np.nan
    check(query, *cache(lengths, 4, 2, (8, 3)), lengths, query_lengths, **options)


@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.usefixtures("formula_or_kernel")
def test_nan_in_unused_rows_reaches_no_gradient(queries):
    *pages, table = cache([13, 3], 4, 1, (8, 8))

    def attend(*arrays):
        return npujax.paged_attention(*arrays, table, [13, 3], [queries] * 2, is_causal=True)

    query = normal(2, (2 * queries, 2, 8))
    got = with_gradients(attend, query, query, *pages)
    expected = with_gradients(attend, query, query, *map(np.nan_to_num, pages))
    assert np.abs(expected[2]).max() > 0
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.edges
@pytest.mark.parametrize("queries", [1, 12])
@pytest.mark.usefixtures("implementation")
def test_traced_pages_and_lengths_that_do_not_fit_spoil_their_own_sequences(queries):
    query, pages = normal(0, (6 * queries, 2, 8)), normal(1, (2, 4, 1, 8))
    table = np.array([[1, 2], [-1, 0], [0, 1], [0, 1], [0, 1], [1, 2**31 - 1]], np.int32)
    key_lengths, query_lengths = np.array([5, 6, 9, -3, 2**31 - 1, 4]), np.full(6, queries)
    attend = jax.jit(partial(npujax.paged_attention, return_residual=True))
    got = attend(query, pages, pages, table, key_lengths, query_lengths)
    last = query[-queries:], pages, pages, [[1]], [4], [queries]
    assert all(np.isnan(array[:-queries]).all() for array in got)
    expected = reference.paged_attention(*last, return_residual=True)
    assert_near([array[-queries:] for array in got], expected, 8)

    def total(query):
        return attend(query, pages, pages, table, key_lengths, query_lengths)[0].sum()

    assert np.isnan(jax.grad(total)(query)).all((1, 2)).tolist() == np.isnan(got[1][:, 0]).tolist()


@pytest.mark.parametrize("key_lengths", [[2, 3], [3, 2]])
@pytest.mark.usefixtures("formula_or_kernel")
def test_traced_lengths_that_are_swapped(key_lengths):
    arrays = normal(2, (2, 1, 8)), *cache([3, 3], 4, 1, (8, 8))
    got = jax.jit(npujax.paged_attention)(*arrays, np.ones(2, int), np.array(key_lengths))
    assert np.isnan(got).all()


@pytest.mark.usefixtures("formula_or_kernel")
def test_pages_before_the_window_may_be_freed():
    query, (*pages, table) = normal(2, (9, 4, 8)), cache([64], 8, 2, (8, 8))
    options = {"is_causal": True, "local_window_size": 15}
    expected = reference.paged_attention(query, *pages, table, [64], [9], **options)
    for array in pages:
        array[table[0, :5]] = np.nan
    assert_near(npujax.paged_attention(query, *pages, table, [64], [9], **options), expected, 8)


@pytest.mark.parametrize("kind", [np.float32, jnp.bfloat16])
def test_gradients_over_several_blocks_with_a_page_that_is_shared(kind):
    table, key_lengths, query_lengths = np.array([[2, 0, 1], [2, 3, 4]]), [300, 130], [5, 3]
    shapes = (8, 4, 8), (8, 4, 8), (5, 100, 2, 8), (5, 100, 2, 8), (4,), ()
    grad, *arrays = (normal(seed, shape, kind) for seed, shape in enumerate(shapes))
    options = {"is_causal": True, "local_window_size": 280, "logits_soft_cap": 3}

    def paged(query, keys, values, sink, scale):
        where = table, key_lengths, query_lengths
        return npujax.paged_attention(
            query, keys, values, *where, sink=sink, scale=scale, **options
        )

    def plain(query, keys, values, sink, scale):
        outs = []
        for own, pages, count in zip(query.split(query_lengths), table, key_lengths, strict=True):
            key, value = (
                a[pages].flatten(0, 1)[:count].repeat_interleave(2, 1) for a in (keys, values)
            )
            logits = 3 * (scale * torch.einsum("qhd,khd->hqk", own, key) / 3).tanh()
            behind = torch.arange(count - len(own), count)[:, None] - torch.arange(count)
            logits = logits.masked_fill((behind < 0) | (behind > 280), -torch.inf)
            weights = torch.cat([logits, sink[:, None, None].expand(4, len(own), 1)], 2).softmax(2)
            outs.append(torch.einsum("hqk,khd->qhd", weights[..., :-1], value))
        return torch.cat(outs)

    assert_near(with_gradients(paged, grad, *arrays), in_pytorch(plain, grad, *arrays), 16)


@pytest.mark.usefixtures("default_choice")
def test_a_step_takes_no_memory_for_the_capacity_of_the_cache():
    pages = jax.ShapeDtypeStruct((4096, 16, 2, 64), jnp.bfloat16)
    arrays = normal(0, (2, 4, 64), jnp.bfloat16), pages, pages, np.zeros((2, 2048), int), [3, 4]
    assert kernels_in(npujax.paged_attention, *arrays) == {"paged_decode"}
    memory = jax.jit(npujax.paged_attention).lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10_000


def test_merging_parts_gives_attention_over_all_of_them():
    query, key, value = (normal(seed, (length, 2, 4)) for seed, length in enumerate((3, 7, 7)))
    parts = [
        npujax.attention(query, key[part], value[part], return_residual=True)
        for part in (slice(2), slice(0), slice(2, None))
    ]
    outs, lses = (np.stack(arrays) for arrays in zip(*parts, strict=True))
    outs[1], lses[1, 0] = np.nan, np.inf
    expected = reference.attention(query, key, value, return_residual=True)
    assert_near(npujax.merge_attention(outs, lses), expected, 8)
    out, lse = npujax.merge_attention(outs[1:2], lses[1:2])
    assert not out.any() and (lse == -np.inf).all()
    gradients = jax.grad(lambda *a: npujax.merge_attention(*a)[0].sum(), (0, 1))(outs, lses)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def int8_cache(lengths, scale_shape):
    """The pages and their table, and the scales and offsets. Those of unused slots are NaN."""
    keys, values, table = cache(lengths, 4, 2, (8, 8))
    is_unused = np.isnan(keys[..., :1, :1]) & (scale_shape == "by slot")
    shape = (*keys.shape[:3], 1) if scale_shape == "by slot" else scale_shape

    def numbers(seed, scale):
        drawn = normal(seed, shape, scale=scale)
        return np.where(is_unused, np.nan, drawn) if is_unused.any() else drawn

    pages = [np.rint(30 * np.nan_to_num(array)).astype(np.int8) for array in (keys, values)]
    scales = {"key_scale": numbers(3, 0.02), "value_scale": numbers(4, 0.02)}
    return *pages, table, scales | {"key_offset": numbers(5, 9), "value_offset": numbers(6, 9)}


@pytest.mark.parametrize(
    ("scale_shape", "query_lengths"),
    quick_and_slow([((2, 8), None), ("by slot", [20, 0, 2]), ((), [1, 0, 3])], ((2, 8), None)),
)
def test_an_int8_cache(scale_shape, query_lengths, dtype):
    lengths = [300, 0, 5]
    *pages, table, numbers = int8_cache(lengths, scale_shape)
    query = normal(2, (sum(query_lengths or [3]), 4, 8), dtype)
    options = {"is_causal": True, "sink": normal(7, 4), "logits_soft_cap": 3.0}
    check(query, *pages, table, lengths, query_lengths, **numbers, **options)


@pytest.mark.edges
@pytest.mark.parametrize(
    ("key_shape", "value_shape"),
    quick_and_slow(
        [((2, 1), "by slot"), ("by slot", (2, 40)), ("by token", ())], ((2, 1), "by slot")
    ),
)
@pytest.mark.usefixtures("implementation")
def test_decoding_on_int8_without_offsets_and_a_missing_page(key_shape, value_shape, dtype):
    lengths = np.array([0, 1, *around(128), 600, 9])
    *floats, table = cache(lengths, 5, 2, (72, 40))
    pages = [np.rint(30 * np.nan_to_num(array)).astype(np.int8) for array in floats]
    slots = {"by slot": (*pages[0].shape[:3], 1), "by token": (*pages[0].shape[:2], 1, 1)}
    key_scale, value_scale = (
        normal(3, slots.get(s, s), dtype, 0.02) for s in (key_shape, value_shape)
    )
    options = {"key_scale": key_scale, "value_scale": value_scale, "sink": normal(7, 6)}
    query = normal(2, (len(lengths), 6, 72), dtype)
    check(query, *pages, table, lengths, **options)
    table[-1, 1] = len(pages[0])
    out = jax.jit(npujax.paged_attention)(query, *pages, table, lengths, **options)
    assert np.isnan(out).any((1, 2)).tolist() == [False] * 6 + [True]


@pytest.mark.slow
def test_the_gradients_on_an_int8_cache_are_those_on_its_floats():
    keys, values, table, numbers = int8_cache([13, 3], "by slot")

    def on_int8(query, numbers):
        return npujax.paged_attention(query, keys, values, table, [13, 3], **numbers)

    def on_floats(query, numbers):
        numbers = jax.tree.map(jnp.nan_to_num, numbers)
        key = (keys.astype(np.float32) + numbers["key_offset"]) * numbers["key_scale"]
        value = (values.astype(np.float32) + numbers["value_offset"]) * numbers["value_scale"]
        return npujax.paged_attention(query, key, value, table, [13, 3])

    query = normal(2, (2, 4, 8))
    got, expected = (jax.vjp(f, query, numbers)[1](query) for f in (on_int8, on_floats))
    for ours, theirs in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(got[1]["key_scale"]).max())


def test_an_int8_cache_is_never_widened_or_copied():
    pages = jax.ShapeDtypeStruct((4096, 64, 2, 64), np.int8)
    scale = jax.ShapeDtypeStruct((*pages.shape[:3], 1), np.float32)

    def attend(query, pages, scale, table, lengths):
        scales = {"key_scale": scale, "value_scale": 0.5}
        return npujax.paged_attention(query, pages, pages, table, lengths, **scales)

    where = np.zeros((2, 2048), np.int32), np.zeros(2, np.int32)
    compiled = (
        jax.jit(attend).lower(normal(0, (2, 4, 64), jnp.bfloat16), pages, scale, *where).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < pages.size / 16


@pytest.mark.parametrize(
    ("pages", "scales", "error", "message"),
    [
        (np.int8, {"key_scale": 1}, TypeError, "value_pages of int8 need a value_scale"),
        (np.float32, {"key_offset": 1}, TypeError, "key_offset needs int8 in key_pages"),
        (np.int8, {"key_scale": np.ones(3), "value_scale": 1}, ValueError, "key_scale must have"),
    ],
)
def test_scales_that_do_not_fit_the_pages(pages, scales, error, message):
    query, pages = np.ones((1, 1, 2), np.float32), np.ones((1, 2, 1, 2), pages)
    with pytest.raises(error, match=message):
        npujax.paged_attention(query, pages, pages, [[0]], [2], **scales)
