from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax import compat, reference
from tests.ascend.kv_cache.test_infer import laid_out
from tests.helpers import assert_near, in_pytorch, normal, quick_and_slow, torch, with_gradients
from tests.ops.kv_cache.test_paged import cache


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("keys", [3, 9])
def test_the_indexer_with_more_queries_or_fewer_keys_than_it_picks(is_causal, keys):
    arrays = normal(0, (5, 8, 4)), normal(1, (keys, 1, 4)), normal(2, (5, 8))
    indices, scores = npujax.index_top_k(*arrays, 4, is_causal=is_causal)
    exact_indices, exact_scores = reference.index_top_k(*arrays, 4, is_causal=is_causal)
    assert_array_equal(indices, exact_indices)
    assert_near(scores, exact_scores, 4)


@pytest.mark.usefixtures("formula_or_kernel")
def test_repeats_an_empty_list_and_nan_in_a_key_that_nobody_lists():
    query, key, value = normal(0, (3, 2, 4)), normal(1, (5, 1, 4)), normal(2, (5, 1, 3))
    indices = np.array([[0, 3, 0], [-1, 2, 1], [1, -1, 4]])
    expected = reference.sparse_attention(query, key, value, indices)
    key[[2, 4]] = value[[2, 4]] = np.nan

    def attend(*arrays):
        return npujax.sparse_attention(*arrays, indices)

    out, *gradients = with_gradients(attend, normal(3, (3, 2, 3)), query, key, value)
    assert_near(out, expected, 4)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_an_index_past_the_keys_is_an_error_or_if_traced_nan():
    arrays = np.zeros((1, 1, 1)), *[np.float32([[[1]], [[2]]])] * 2, np.array([[2, 1]])
    with pytest.raises(IndexError, match="indices holds 2, but key has 2 rows"):
        npujax.sparse_attention(*arrays)
    assert np.isnan(jax.jit(npujax.sparse_attention)(*arrays).item())


@pytest.mark.slow
@pytest.mark.usefixtures("formula_or_kernel")
def test_several_blocks_of_queries():
    query, key, weights = (
        normal(0, (2, 701, 8, 16)),
        normal(1, (2, 720, 1, 16)),
        normal(2, (2, 701, 8)),
    )
    indices, scores = npujax.index_top_k(query, key, weights, 96)
    assert_near(scores, reference.index_top_k(query, key, weights, 96)[1], 8)

    def plain(query, key, value):
        lists = torch.tensor(np.asarray(indices)).long()
        keys, values = (a[torch.arange(2)[:, None, None], lists, 0] for a in (key, value))
        logits = torch.einsum("bqhd,bqkd->bqhk", query, keys) / 4
        return logits.masked_fill(lists[:, :, None] < 0, -torch.inf).softmax(-1) @ values

    arrays = normal(3, query.shape), query, key, normal(4, key.shape)
    got = with_gradients(partial(npujax.sparse_attention, indices=indices), *arrays)
    assert_near(got, in_pytorch(plain, *arrays), 16)


def test_the_indexer_picks_a_nan_first_so_that_it_shows():
    query, key, weights = normal(0, (64, 2, 4)), normal(1, (128, 1, 4)), normal(2, (64, 2))
    key[5] = -np.nan
    indices, scores = npujax.index_top_k(query, key, weights, 2)
    assert (indices[:, 0] == 5).all() and np.isnan(scores[:, 0]).all()
    assert np.isfinite(scores[:, 1]).all()


LAYOUTS = [("BSND", "BSND"), ("TND", "TND"), ("TND", "PA_BSND"), ("BSND", "PA_BSND")]


@pytest.mark.parametrize(("of_query", "of_key"), quick_and_slow(LAYOUTS, ("TND", "PA_BSND")))
def test_ascends_layouts_beside_a_loop_over_the_sequences(of_query, of_key):
    query_lengths, key_lengths = [3, 0, 2], [7, 2, 5]
    *pages, table = cache(key_lengths, 4, 1, (6, 3))
    ends = np.cumsum(key_lengths)
    keys, values = (
        np.split(reference.read_pages(p, table, key_lengths, size=14).astype("f"), ends[:-1])
        for p in pages
    )
    queries = [normal(b, (length, 8, 6)) for b, length in enumerate(query_lengths)]
    weights = [normal(b + 3, (length, 8)) for b, length in enumerate(query_lengths)]
    query = laid_out(queries, of_query, 4)
    is_paged = of_key == "PA_BSND"
    key, value = pages if is_paged else (laid_out(a, of_key, 8) for a in (keys, values))
    shared = {
        "layout_query": of_query,
        "block_table": table if is_paged else None,
        "actual_seq_lengths_query": np.cumsum(query_lengths)
        if of_query == "TND"
        else query_lengths,
    }
    lengths = ends if of_key == "TND" else key_lengths

    picked = [reference.index_top_k(*a, 6) for a in zip(queries, keys, weights, strict=True)]
    indices, scores = compat.npu_lightning_indexer(
        query,
        key,
        laid_out([w[..., None] for w in weights], of_query, 4)[..., 0],
        **shared,
        layout_key=of_key,
        actual_seq_lengths_key=lengths,
        sparse_count=6,
        return_value=True,
    )
    assert_array_equal(indices, laid_out([i[:, None] for i, _ in picked], of_query, 4, -1))
    assert_near(scores, laid_out([s[:, None] for _, s in picked], of_query, 4, -np.inf), 4)

    out, largest, total = compat.npu_sparse_flash_attention(
        *(query[..., :4], key[..., :4], value, indices, 0.5),
        **shared,
        query_rope=query[..., 4:],
        key_rope=key[..., 4:],
        layout_kv=of_key,
        actual_seq_lengths_kv=lengths,
        attention_mode=2,
        return_softmax_lse=True,
    )
    exact = [
        reference.sparse_attention(*arrays, own, scale=0.5, return_residual=True)
        for *arrays, (own, _) in zip(queries, keys, values, picked, strict=True)
    ]
    assert_near(out, laid_out([own for own, _ in exact], of_query, 4, 0), 8)
    lse = laid_out([own[..., None] for _, own in exact], of_query, 4)[..., None, :, :, 0]
    is_a_query = ~np.isnan(lse)
    assert_near((largest + np.log(total))[is_a_query], lse[is_a_query], 8)
