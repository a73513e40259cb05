"""Ascend's fused attention. `cases.py` has its formulas, in the layout BSND."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, reference
from tests.ascend.attention.cases import kept
from tests.helpers import assert_near, f64, normal, quick_and_slow

TRIANGLE = ~np.tri(2048, dtype=bool)
NOTHING_HIDDEN = np.zeros((2, 3), bool)
WORKED = np.zeros((1, 2, 1)), np.zeros((1, 3, 1)), np.array([1.0, 2, 4]).reshape(1, 3, 1), 1, "bsh"
LAYOUTS = {
    "BSND": lambda a: a,
    "BNSD": lambda a: a.swapaxes(1, 2),
    "BSH": lambda a: a.reshape(*a.shape[:2], -1),
    "SBH": lambda a: a.reshape(*a.shape[:2], -1).swapaxes(0, 1),
}


def arrays(*lead):
    """A query, key, value and result's gradient."""
    shapes = (5, 4, 3), (7, 2, 3), (7, 2, 2), (5, 4, 2)
    return [normal(seed, (*lead, *shape)) for seed, shape in enumerate(shapes)]


def backward_of(results, scale=1.0, v2=False, **options):
    out, largest, total, _, seed, offset, _ = results
    f = compat.npu_fusion_attention_grad_v2 if v2 else compat.npu_fusion_attention_grad
    saved = {"attention_in": out, "softmax_max": largest, "softmax_sum": total}
    return partial(f, **saved, seed=seed, offset=offset, scale_value=scale, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sparse_mode": 3}, [7 / 3, 7 / 3]),
        ({"atten_mask": NOTHING_HIDDEN, "pre_tockens": 1, "next_tockens": 0}, [1, 1.5]),
        (
            {"atten_mask": np.eye(2, 3, dtype=np.uint8), "sparse_mode": 1, "next_tockens": 0},
            [3, 2.5],
        ),
        ({"atten_mask": TRIANGLE, "sparse_mode": 2}, [1, 1.5]),
        ({"atten_mask": TRIANGLE, "sparse_mode": 3}, [1.5, 7 / 3]),
        ({"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0}, [1.5, 3]),
        ({"atten_mask": TRIANGLE, "sparse_mode": 4}, [7 / 3, 7 / 3]),
        ({"sink": np.zeros(1)}, [1.75, 1.75]),
    ],
)
def test_the_worked_values(options, expected):
    out = compat.npu_fusion_attention(*WORKED, **options)[0]
    np.testing.assert_allclose(out.ravel(), expected, rtol=1e-6)


def test_pse_is_added_before_scaling():
    results = compat.npu_fusion_attention(*WORKED, np.array([[[[0.0, 0, 2]]]]), scale=0.5)
    for got, expected in zip(results, (2.94029, 1, 1.73576), strict=False):
        np.testing.assert_allclose(got, expected, rtol=1e-5)
    assert [a.shape for a in results[:4]] == [(1, 2, 1), (1, 1, 2, 8), (1, 1, 2, 8), (0,)]
    assert results[4:] == (0, 0, 6) and {*map(type, results[4:])} == {int}


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_query_that_sees_nothing():
    mask = np.array([[1, 1, 1], [0, 1, 1]], bool)
    results = out, largest, total, *_ = compat.npu_fusion_attention(*WORKED, atten_mask=mask)
    assert out.ravel().tolist() == [0, 1]
    assert (largest[0, 0, 0] == np.finfo("f").min).all() and (
        total[0, 0, 0] == np.finfo("f").max
    ).all()
    dv = backward_of(results, atten_mask=mask)(*WORKED[:3], np.ones((1, 2, 1)), *WORKED[3:])[2]
    assert dv.ravel().tolist() == [1, 0, 0]


@pytest.mark.parametrize("layout", quick_and_slow(LAYOUTS, "SBH"))
def test_each_layout_with_ropes(layout):
    query, key, value, dy = arrays(2)
    ropes, pse = (normal(4, (2, 5, 4, 6)), normal(5, (2, 7, 2, 6))), normal(6, (1, 4, 1, 7))

    def functional(query, key, value, pse, query_rope, key_rope):
        joined = jnp.concatenate([query, query_rope], -1), jnp.concatenate([key, key_rope], -1)
        return npujax.attention(*joined, value, pse, scale=0.5)

    expected, pull = jax.vjp(jax.jit(functional), query, key, value, pse, *ropes)
    laid_out = LAYOUTS[layout]
    options = {"pse": pse, "pse_type": 0, "scale": 0.5, "head_num": 4, "input_layout": layout}
    options |= {"query_rope": laid_out(ropes[0]), "key_rope": laid_out(ropes[1])}
    results = compat.npu_fusion_attention_v2(*map(laid_out, (query, key, value)), **options)
    assert_near(results[0], laid_out(f64(expected)), 2)
    *got, dsink = backward_of(results, v2=True, **options)(*map(laid_out, (query, key, value, dy)))
    assert_near(got, [f64(g) if g.shape == pse.shape else laid_out(f64(g)) for g in pull(dy)], 4)
    assert (dsink.shape, dsink.dtype) == ((0,), np.float32)


@pytest.mark.parametrize("softmax_layout", quick_and_slow(["", "TND"], ""))
@pytest.mark.usefixtures("formula_or_kernel")
def test_packed_with_dropout(softmax_layout):
    *qkv, dy = arrays()
    options = {"actual_seq_qlen": (2, 2, 5, 0), "actual_seq_kvlen": [3, 4, 7, 0], "keep_prob": 0.7}
    options |= {"head_num": 4, "input_layout": "TND", "softmax_layout": softmax_layout}

    def forward(*qkv):
        return compat.npu_fusion_attention(*qkv, **options, seed=-5, offset=2**40)

    results = out, largest, total, _, *numbers = forward(*qkv)
    assert numbers == [-5, 2**40, 4 * (2 * 3 + 3 * 3)]
    first, last = np.split(kept((60,), 0.7, -5, 2**40), [24])
    keep = [first.reshape(4, 2, 3), True, last.reshape(4, 3, 3)]
    exact, lse = reference.packed_attention(
        *qkv, [2, 0, 3], [3, 1, 3], scale=1, dropout_rate=0.3, keep=keep, return_residual=True
    )
    if not softmax_layout:
        lse = np.concatenate([lse[:2].T.ravel(), lse[2:].T.ravel()]).reshape(5, 4)
    assert_near((out, largest + jnp.log(total)), (exact, lse[..., None].repeat(8, -1)), 4)
    pulled = jax.vjp(lambda *qkv: forward(*qkv)[0], *qkv)[1](dy)
    assert_near(backward_of(results, **options)(*qkv, dy)[:3], [*map(f64, pulled)], 2)


@pytest.mark.usefixtures("formula_or_kernel")
def test_ring_attention_sums_the_blocks_gradients():
    query, key, value, dy = arrays(1)
    f = partial(npujax.attention, scale=1, return_residual=True)
    (out, lse), pull = jax.vjp(f, query, key, value)
    largest = np.repeat(lse.mT[..., None], 8, -1)
    backward = backward_of((out, largest, np.ones_like(largest), None, 0, 0, 0))
    blocks = [backward(query, key[:, s], value[:, s], dy, 4, "BSND") for s in np.s_[:3, 3:]]
    dq, dk, dv, dpse, _ = zip(*blocks, strict=True)
    got = dq[0] + dq[1], jnp.concatenate(dk, 1), jnp.concatenate(dv, 1)
    assert_near(got, [*map(f64, pull((dy, jnp.zeros_like(lse))))], 8)
    assert dpse == (None, None)


def test_the_stream_of_dropout():
    def stream(size, p=0.25, seed=1, offset=0):
        packed = compat._npu_dropout_gen_mask(None, size, p, seed, offset)
        assert packed.dtype == np.uint8 and len(packed) % 16 == 0
        return np.unpackbits(packed, bitorder="little")

    size = 2**16
    bits = stream([size])
    np.testing.assert_array_equal(stream((3, 43)), np.pad(bits[:129], (0, 127)))
    assert stream([size], p=0).all() and not stream([size], p=1).any()
    assert bits.mean() == pytest.approx(0.75, abs=4 * np.sqrt(0.75 * 0.25 / size))
    others = [stream([size], seed=2), stream([size], seed=1 + 2**32), stream([size], offset=1)]
    for other in others + [np.roll(bits, lag) for lag in (1, 2, 16, 256, 4096)]:
        assert abs(np.corrcoef(bits, other)[0, 1]) < 4 / np.sqrt(size)


def test_a_dropout_mask_replaces_the_stream():
    mask = np.zeros(16, np.uint8)
    mask[0] = 0b100_011
    results = compat.npu_fusion_attention(*WORKED, keep_prob=0.5, dropout_mask=mask, offset=7)
    np.testing.assert_allclose(results[0].ravel(), [2, 8 / 3], rtol=1e-6)
    assert results[4:6] == (0, 7)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"sparse_mode": 5}, NotImplementedError),
        ({"prefix": [1]}, NotImplementedError),
        ({"padding_mask": NOTHING_HIDDEN}, NotImplementedError),
        ({"pse_type": 2}, NotImplementedError),
        ({"q_start_idx": [0]}, NotImplementedError),
        ({"keep_prob": 0.5}, ValueError),
        ({"keep_prob": 0, "seed": 1}, ValueError),
        ({"atten_mask": NOTHING_HIDDEN, "sparse_mode": 2}, ValueError),
        ({"atten_mask": TRIANGLE}, ValueError),
        ({"pre_tokens": -2, "next_tokens": 1, "atten_mask": NOTHING_HIDDEN}, ValueError),
        ({"actual_seq_qlen": [2], "actual_seq_kvlen": [3]}, ValueError),
        ({"softmax_layout": "TND"}, ValueError),
        ({"query_rope": WORKED[0]}, ValueError),
        ({"dropout_mask": np.zeros(0, np.uint8)}, ValueError),
    ],
)
def test_what_is_refused_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        compat.npu_fusion_attention_v2(*WORKED, **options)


def test_the_v2_forms_differ_as_documented():
    added = {"query_rope", "key_rope", "pse_type", "q_start_idx", "kv_start_idx"}
    for name in ("npu_fusion_attention", "npu_fusion_attention_grad"):
        old, new = (inspect.signature(getattr(compat, name + v)).parameters for v in ("", "_v2"))
        renamed = [(key.replace("tockens", "tokens"), p.default) for key, p in old.items()]
        assert [(key, p.default) for key, p in new.items() if key not in added] == renamed
