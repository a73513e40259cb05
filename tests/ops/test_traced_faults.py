"""What is an error when it is concrete gives NaN when it is traced, and only where it matters.

The families' own tests have the functional operators' indices and lengths.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, optim
from tests.helpers import normal

pytestmark = pytest.mark.slow

ROWS, PACKED, PAGES = normal(0, (2, 3, 1, 4)), normal(1, (5, 1, 4)), normal(2, (2, 2, 1, 4))
NOTHING_HIDDEN, ENDS = np.zeros((3, 4), bool), np.array([2, 5])


def infer(query, keys, layout, **options):
    options = {"input_layout": layout, "softmax_lse_flag": True, **options}
    return compat.npu_fused_infer_attention_score(query, keys, keys, **options)


def infer_on_pages(table=((0, 1), (1, 0)), keys=(3, 3), queries=(3, 3), **options):
    where = {"block_table": table, "actual_seq_lengths_kv": keys, "actual_seq_lengths": queries}
    return infer(ROWS, PAGES[:, :, 0], "BSND", **where, **options)


def infer_packed(queries=ENDS, keys=ENDS, **options):
    lengths = {"actual_seq_lengths": queries, "actual_seq_lengths_kv": keys}
    return infer(PACKED, PACKED, "TND", **lengths, **options)


def fusion(ends, **options):
    lengths = {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
    return compat.npu_fusion_attention(PACKED, PACKED, PACKED, 1, "TND", **lengths, **options)[0]


def sparse(table=((0, 1), (1, 0)), ends=ENDS):
    shared = {"block_table": table, "layout_query": "TND", "actual_seq_lengths_query": ends}
    paged = {"layout_key": "PA_BSND", "actual_seq_lengths_key": [3, 3], "return_value": True}
    picked = compat.npu_lightning_indexer(
        PACKED, PAGES, PACKED[..., 0], **shared, **paged, sparse_count=1
    )
    paged = {"layout_kv": "PA_BSND", "actual_seq_lengths_kv": [3, 3], "attention_mode": 2}
    lists = np.zeros((5, 1, 1), int)
    out, _, _ = compat.npu_sparse_flash_attention(PACKED, PAGES, PAGES, lists, 1, **shared, **paged)
    return *picked, out


def gathered(ends):
    targets = jnp.zeros((2, 4, 1, 4))
    return compat.npu_gather_pa_kv_cache(
        PAGES, PAGES, [[0, 1], [1, 0]], ends, *targets, is_seq_lens_cumsum=True
    )


def grouped(xs, weights, group_type, ends, **options):
    options = {"group_list": jnp.array(ends), "split_item": 2, **options}
    return compat.npu_grouped_matmul(xs, weights, group_type=group_type, **options)


def smoothed(ends):
    return compat.npu_dynamic_quant(PACKED[:, 0], smooth_scales=np.ones((2, 4)), group_index=ends)


def mx(ends):
    return compat.npu_grouped_dynamic_mx_quant(PACKED[:, 0], ends)[0]


def loss(smoothing):
    return npujax.cross_entropy(PACKED[:, 0], np.arange(5) % 4, label_smoothing=smoothing)


def update(name, value):
    optimizer = optim.adamw(0.1, **{name: value})
    return optimizer.update(PACKED, optimizer.init(PACKED), PACKED)[0]


X, WEIGHTS, TABLE = PACKED[:, 0], normal(3, (2, 4, 3)), [[0, 1], [1, 0]]
WEIGHT_SCALE = {"antiquant_scale": [np.ones((2, 3), np.float32)]}
masked = partial(infer_on_pages, atten_mask=NOTHING_HIDDEN)
# A function of one argument, a good value and a bad one, and how many leading rows are untouched.
FAULTS = {
    "infer, keys": (
        lambda n: infer(ROWS, ROWS, "BSND", actual_seq_lengths_kv=n),
        [2, 3],
        [2, 4],
        1,
    ),
    "infer on pages, queries": (lambda n: infer_on_pages(queries=n), [3, 3], [3, -1], 1),
    "infer on pages, table": (infer_on_pages, TABLE, [[0, 1], [2, 0]], 1),
    "infer with a mask, table": (masked, TABLE, [[0, 1], [1, 2]], 1),
    "infer with a mask, keys": (lambda n: masked(keys=n), [3, 3], [3, 5], 1),
    "packed infer": (infer_packed, ENDS, [2, 1], 2),
    "packed infer, mask": (partial(infer_packed, atten_mask=NOTHING_HIDDEN), ENDS, [2, 6], 2),
    "packed infer, mask, keys": (
        lambda ends: infer_packed(keys=ends, atten_mask=NOTHING_HIDDEN),
        ENDS,
        [2, 6],
        2,
    ),
    "fusion": (fusion, ENDS, [2, 6], 2),
    "fusion, dropout": (
        partial(fusion, keep_prob=0.5, dropout_mask=np.full(2, 255, np.uint8)),
        ENDS,
        [1, 5],
        0,
    ),
    "sparse, table": (sparse, TABLE, [[0, 1], [1, 2]], 2),
    "sparse, queries": (lambda ends: sparse(ends=ends), ENDS, [2, 6], 2),
    "gather": (gathered, [0, 1, 4], [1, 2, 4], 0),
    "grouped": (partial(grouped, [X], [WEIGHTS], 0), ENDS, [2, 1], 2),
    "grouped, lists": (partial(grouped, [X[:2], X[2:]], list(WEIGHTS), 0), ENDS, [2, 4], 2),
    "grouped, summed axis": (partial(grouped, [X.T], [X], 2), ENDS, [2, 6], 1),
    "grouped, int8": (
        partial(grouped, [X], [WEIGHTS.astype(np.int8)], 0, **WEIGHT_SCALE),
        ENDS,
        [2, 6],
        2,
    ),
    "smoothing": (smoothed, ENDS, [2, 6], 2),
    "mx": (mx, ENDS, [2, 6], 2),
    "k": (lambda k: npujax.top_k_top_p(X[:2], k=k), [2, 2], [2, 0], 1),
    "p": (lambda p: npujax.top_k_top_p(X[:2], p=p), [0.5, 0.5], [0.5, 1.5], 1),
    "label_smoothing": (loss, 0.5, -0.5, 0),
    "b1": (partial(update, "b1"), 0.5, 1.5, 0),
    "eps_root": (partial(update, "eps_root"), 0.0, -1e-9, 0),
    "max_grad_norm": (partial(update, "max_grad_norm"), 1.0, -1.0, 0),
    "lr_scale": (partial(update, "lr_scale"), 1.0, -1.0, 0),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.usefixtures("formula_or_kernel")
def test_it_is_an_error_or_if_traced_spoils_what_depends_on_it(name):
    f, good, bad, untouched = FAULTS[name]
    with pytest.raises((ValueError, IndexError)):
        f(np.array(bad))
    jitted = jax.jit(f)
    results = (jax.tree.leaves(jitted(np.array(value))) for value in (bad, good))
    for got, expected in zip(*results, strict=True):
        is_integer = jnp.issubdtype(got.dtype, jnp.integer)
        got, expected = np.float32(got), np.float32(expected)
        assert not np.isnan(expected).any()
        np.testing.assert_array_equal(got[:untouched], expected[:untouched])
        np.testing.assert_array_equal(got[untouched:], -1 if is_integer else np.nan)


# Each takes a maximum or a minimum along its last axis.
WITH_A_MAXIMUM = {
    "attention": lambda x: npujax.attention(
        x[:, None, :1], x[0, :, None, None], x[0, :, None, None]
    ),
    "merge_attention": lambda x: npujax.merge_attention(jnp.ones((*x.T.shape, 1)), x.T)[0],
    "cross_entropy": lambda x: npujax.cross_entropy(x, np.full(len(x), 5)),
    "scaled_masked_softmax": npujax.scaled_masked_softmax,
    "mhc_sinkhorn": lambda x: npujax.mhc_sinkhorn(x[:, :16].reshape(-1, 4, 4)),
    "top_k_top_p": partial(npujax.top_k_top_p, k=3, p=0.5),
    "npu_dynamic_quant": lambda x: compat.npu_dynamic_quant(x, quant_mode="perchannel")[1],
}


@pytest.mark.optimized
@pytest.mark.parametrize("name", WITH_A_MAXIMUM)
def test_no_formula_drops_a_nan_from_a_large_array(name):
    x = normal(0, (512, 512))
    x[7, 0] = np.nan
    with npujax.kernels(False):
        assert np.isnan(WITH_A_MAXIMUM[name](x)).any()


@pytest.mark.optimized
@pytest.mark.parametrize("norm_type", [np.inf, -np.inf, 0, 1, 2, 3, -1])
def test_renorms_formula_leaves_a_row_with_nan_alone_in_a_large_table(norm_type):
    table = 100 + normal(0, (128, 128))
    table[7, 0] = np.nan
    with npujax.kernels(False):
        got = npujax.embedding_renorm(table, np.arange(128), 0.1, norm_type)
    np.testing.assert_array_equal(got[7], table[7])
    assert got[8].max() < 99
