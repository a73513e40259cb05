"""The two operators that keep their states in a pool, against loops that follow Ascend's manual."""

import jax
import numpy as np
import pytest

from npujax import compat, reference
from tests.helpers import assert_near, f64, normal

LENGTHS, SLOTS = np.array([3, 1, 0, 2]), np.array([6, 2, 4, 0, 5, 1, -1])
TOKENS = {
    "query": normal(0, (7, 2, 3)),
    "key": normal(1, (7, 2, 3), scale=0.5),
    "value": normal(2, (7, 4, 5)),
    "beta": abs(normal(3, (7, 4), scale=0.5)),
    "g": -abs(normal(4, (7, 4))),
}
POOL = normal(5, (8, 4, 5, 3))


def recurrent(slots=SLOTS, accepted=None, lengths=LENGTHS, gk=None):
    where = {"actual_seq_lengths": lengths, "ssm_state_indices": slots}
    return compat.npu_recurrent_gated_delta_rule_functional(
        **TOKENS, state=POOL, scale=0.5, num_accepted_tokens=accepted, gk=gk, **where
    )


def test_each_token_stores_its_state_and_a_sequence_starts_from_its_last_accepted_one():
    accepted, gk = np.array([2, 1, 1, 2]), -abs(normal(6, (7, 4, 3)))
    query, key, value, beta, g = map(f64, TOKENS.values())
    query, key = query.repeat(2, 1), key.repeat(2, 1)
    out, pool = np.zeros_like(value), f64(POOL)
    for start, length, count in zip(LENGTHS.cumsum() - LENGTHS, LENGTHS, accepted, strict=True):
        state = f64(POOL[SLOTS[start + count - 1]])
        for t in range(start, start + length):
            state = state * np.exp(g[t, :, None] + gk[t])[:, None, :]
            update = beta[t, :, None] * (value[t] - np.einsum("nvk,nk->nv", state, key[t]))
            pool[SLOTS[t]] = state = state + update[:, :, None] * key[t, :, None, :]
            out[t] = 0.5 * np.einsum("nvk,nk->nv", state, query[t])
    assert_near(recurrent(accepted=accepted, gk=gk), (out, pool), 4)


def test_the_chunked_operators_states_are_transposed():
    given = {"initial_state": POOL[:4], "actual_seq_lengths": LENGTHS, "scale": 0.5}
    query, key, value, beta, g = TOKENS.values()
    out, state = reference.gated_delta_rule(
        query, key, value, g, beta, initial_state=POOL[:4].mT, lengths=LENGTHS, scale=0.5
    )
    assert_near(compat.npu_chunk_gated_delta_rule(**TOKENS, **given), (out, state.mT), 4)
    with pytest.raises(TypeError, match="scale is required"):
        compat.npu_chunk_gated_delta_rule(**TOKENS, **given | {"scale": None})


@pytest.mark.parametrize(
    "fault",
    [
        {"slots": np.array([6, 2, 4, 0, 8, 1, -1])},
        {"accepted": np.array([1, 1, 1, 3])},
        {"lengths": np.array([3, 1, 0, 4])},
    ],
    ids=["slot", "accepted", "length"],
)
@pytest.mark.slow
def test_a_sequence_that_does_not_fit_is_an_error_or_if_traced_is_nan_and_not_stored(fault):
    with pytest.raises((IndexError, ValueError)):
        recurrent(**fault)
    (out, pool), (good_out, good_pool) = jax.jit(recurrent)(**fault), recurrent()
    assert_near(out[:4], f64(good_out[:4]))
    assert np.isnan(out[4:6]).all()
    assert_near(pool[::2], f64(good_pool[::2]))
    np.testing.assert_array_equal(pool[1::2], POOL[1::2])


X, WEIGHT, LINES = normal(0, (9, 5)), normal(1, (3, 5)), normal(2, (6, 4, 5))
STARTS, INDICES = np.array([0, 1, 4, 6, 6, 8]), np.array([5, 0, -1, 2, 3])


def fused(**options):
    options = {"query_start_loc": STARTS, "cache_indices": INDICES} | options
    return compat.npu_fused_causal_conv1d(X, WEIGHT, jax.numpy.array(LINES), **options)


@pytest.mark.parametrize("accepted", [None, np.array([1, 3, 0, 2, 1])])
@pytest.mark.parametrize("computed", [None, np.array([0, 1, 0, 7, 0])])
def test_the_convolutions_lines(accepted, computed):
    y, lines = np.zeros(X.shape), f64(LINES)
    for b, line in enumerate(INDICES):
        if line == -1:
            continue
        history = LINES[line] if accepted is None else LINES[line, : accepted[b] + 1]
        if computed is not None and computed[b] == 0:
            history = np.zeros((2, 5))
        joined = np.vstack([history, X[STARTS[b] : STARTS[b + 1]]])
        for position, t in enumerate(range(STARTS[b], STARTS[b + 1]), len(history)):
            y[t] = (f64(WEIGHT) * joined[position - 2 : position + 1]).sum(0)
        lines[line, -len(joined[-4:]) :] = joined[-4:]
    assert_near(fused(num_accepted_tokens=accepted, num_computed_tokens=computed), (lines, y), 4)


@pytest.mark.parametrize(
    "fault",
    [
        {"cache_indices": np.array([5, 0, -1, 2, 6])},
        {"num_accepted_tokens": np.array([3, 3, 3, 3, 4])},
        {"query_start_loc": np.array([0, 1, 4, 6, 6, 10])},
    ],
    ids=["line", "accepted", "length"],
)
@pytest.mark.slow
def test_the_same_for_a_sequence_of_the_convolution(fault):
    with pytest.raises((IndexError, ValueError)):
        fused(**fault)
    (lines, y), (_, good_y) = jax.jit(fused)(**fault), fused()
    assert_near(y[:6], f64(good_y[:6]))
    assert np.isnan(y[6:8]).all()
    np.testing.assert_array_equal(lines[3], LINES[3])


def test_the_prefix_cache_is_out_of_scope():
    with pytest.raises(NotImplementedError, match="cache_indices with two axes"):
        fused(cache_indices=INDICES[:, None])
