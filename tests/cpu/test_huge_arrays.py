"""Each kernel on more than 2^31 values: zeros, which take no memory until written, and a tail."""

import math
import mmap
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npujax
from npujax import compat, reference
from npujax.optim._clipping import norm_over_limit
from tests.helpers import assert_rounded_once, assert_same, f64, normal

MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.xdist_group("huge"),  # One at a time.
    pytest.mark.skipif(MEMORY < 20 * 2**30, reason="Adam's three arrays alone are 12 GiB"),
    pytest.mark.usefixtures("widest_kernel"),
]

BF16 = jnp.bfloat16
TAIL = 3  # Rows. Even the first of them starts past 2^31 in the largest array.


def after_zeros(*tails):
    """Each tail after as many rows of zeros. The memory is aligned, so JAX reads it in place."""
    rows = 2**31 // max(tail[0].size for tail in tails) + 1 + TAIL
    arrays = []
    for tail in tails:
        memory = mmap.mmap(-1, rows * tail[0].nbytes, mmap.MAP_PRIVATE)
        arrays.append(np.frombuffer(memory, tail.dtype).reshape(rows, *tail.shape[1:]))
        arrays[-1][-TAIL:] = tail
    return arrays


def tail_of(results, rows):
    arrays = map(np.asarray, jax.tree.leaves(results))
    return [a[-TAIL:].copy() if a.shape[:1] == (rows,) else a for a in arrays]


def assert_as_on_the_tails(f, *tails):
    arrays = after_zeros(*tails)
    assert_same(tail_of(f(*arrays), len(arrays[0])), tail_of(f(*tails), TAIL))


def test_adam():
    var, m, v, grad = tails = [abs(normal(i, (TAIL, 1000), BF16)) for i in range(4)]
    *out, huge_grad = after_zeros(*tails)
    compat.npu_bert_apply_adam(0.1, 0.9, 0.999, 1e-6, huge_grad, -1, 0, 0, out=out)
    for got, exact in zip(out, reference.bert_apply_adam(var, m, v, grad, lr=0.1), strict=True):
        assert_rounded_once(got[-TAIL:], exact, 1 + np.abs(exact))


def test_the_gradient_norm():
    tail = normal(0, (TAIL, 1000), BF16)
    norm = norm_over_limit(after_zeros(tail), 1.0, ())
    assert norm == pytest.approx(np.linalg.norm(f64(tail)), rel=1e-6)


def test_renorm():
    tail = normal(0, (TAIL, 1000), BF16)
    (table,) = after_zeros(tail)
    compat.embedding_renorm_(table, [-1, len(table) - 3], 1, 2)
    assert_rounded_once(table[-TAIL:], reference.embedding_renorm(tail, [0, 2], 1))


@pytest.mark.parametrize("backward", [False, True])
def test_mhc_post(backward):
    x, h_out = normal(0, (TAIL, 4, 4099), BF16), normal(1, (TAIL, 4099), BF16)
    arrays = x, normal(2, (TAIL, 4, 4)), h_out, normal(3, (TAIL, 4))
    if backward:
        assert_as_on_the_tails(compat.npu_mhc_post_backward, x[::-1], *arrays)
    else:
        assert_as_on_the_tails(npujax.mhc_post, *arrays)


def test_mhc_pre():
    n, width = 2, 4099
    gates = normal(1, (8, n * width), scale=1 / math.sqrt(n * width)), normal(2, 3), normal(3, 8)

    @jax.jit
    def both_ways(x):
        y, pull = jax.vjp(npujax.mhc_pre, x, *gates)
        dx, dphi, *_ = pull(y)
        return y, dx, dphi

    assert_as_on_the_tails(both_ways, normal(0, (TAIL, n, width), BF16))


ROWS = normal(0, (TAIL, 4098), BF16)


@pytest.mark.parametrize(
    "f",
    [
        partial(npujax.rms_norm, gamma=normal(1, 4098)),
        npujax.swiglu,
        partial(npujax.rotary_mul, cos=normal(1, (1, 4098)), sin=normal(2, (1, 4098))),
        lambda x: npujax.cross_entropy(x, jnp.full(len(x), 7)),
    ],
    ids=["rms_norm", "swiglu", "rotary_mul", "cross_entropy"],
)
def test_a_row_wise_operators_gradient(f):
    def gradient(x):
        y, pull = jax.vjp(f, x)
        return pull(y)

    assert_as_on_the_tails(jax.jit(gradient), ROWS)


def test_sinkhorn():
    sinkhorn = partial(npujax.mhc_sinkhorn, num_iters=1)
    x, grad = normal(0, (TAIL, 8, 8), BF16), normal(1, (TAIL, 8, 8))
    assert_as_on_the_tails(sinkhorn, x)
    assert_as_on_the_tails(jax.jit(lambda x, grad: jax.vjp(sinkhorn, x)[1](grad)), x, grad)
