from functools import partial

import jax
import numpy as np
import pytest

import npujax
from npujax import reference
from tests.helpers import (
    assert_near,
    both_ways,
    in_pytorch,
    normal,
    quick_and_slow,
    torch,
    with_gradients,
)


def inputs(tokens, sequences, taps, channels, dtype=np.float32):
    shapes = (*tokens, channels), (taps, channels), (channels,), (sequences, taps - 1, channels)
    return [normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]


def conv(x, weight, bias, state, module=npujax, lengths=None):
    return module.causal_conv1d(x, weight, bias, initial_state=state, lengths=lengths)


def by_conv1d(x, weight, bias, states, lengths):
    pieces = x if lengths is None else x[: sum(lengths)].split(list(lengths))
    joined = [torch.cat(pair) for pair in zip(states, pieces, strict=True)]
    convolve = partial(torch.conv1d, weight=weight.T[:, None], bias=bias, groups=len(bias))
    ys = [convolve(z.T).T for z in joined if len(z) >= len(weight)]
    y = torch.stack(ys) if lengths is None else torch.cat([*ys, 0 * x[sum(lengths) :]])
    return y, torch.stack([z[len(z) - len(weight) + 1 :] for z in joined])


def check_both_ways(arrays, lengths):
    x, _, _, state = arrays
    grads = normal(4, x.shape, x.dtype), normal(5, state.shape, x.dtype)
    got = with_gradients(partial(conv, lengths=lengths), grads, *arrays)
    assert_near(got[0], conv(*arrays, reference, lengths), 4)
    assert_near(got, in_pytorch(partial(by_conv1d, lengths=lengths), grads, *arrays), 4)


@pytest.mark.parametrize("lengths", [None, (9, 0, 1, 2, 6)], ids=["batched", "packed"])
@pytest.mark.usefixtures("implementation")
def test_both_ways(lengths, dtype):
    check_both_ways(inputs([20] if lengths else [5, 7], 5, 4, 19, dtype), lengths)


@pytest.mark.edges
@pytest.mark.parametrize(
    ("taps", "channels", "lengths"),
    quick_and_slow(
        [
            (1, 3, (2, 3)),
            (2, 1, (5,)),
            (7, 33, (1, 0, 8, 3)),
            (3, 1025, (130, 67)),
            (4, 16, (1, 1)),
        ],
        (7, 33, (1, 0, 8, 3)),
    ),
)
@pytest.mark.usefixtures("implementation")
def test_sizes_around_a_vector_a_tile_and_a_block(taps, channels, lengths):
    check_both_ways(inputs([sum(lengths)], len(lengths), taps, channels), lengths)


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_nan_reaches_no_other_sequence_and_one_in_a_spare_row_reaches_nothing():
    arrays = x, _, _, state = inputs([12], 3, 4, 5)
    f = jax.jit(both_ways(partial(conv, lengths=[4, 2, 4])))
    grads = [np.ones_like(x), np.ones_like(state)]
    clean = jax.block_until_ready(f(*arrays, grad=grads))  # It reads the arrays in place.
    x[10:] = grads[0][10:] = np.nan
    jax.tree.map(np.testing.assert_array_equal, f(*arrays, grad=grads), clean)

    x[4:6] = grads[0][4:6] = state[1] = grads[1][1] = np.nan
    (y, new_state), dx, _, _, dstate = f(*arrays, grad=grads)
    others = np.r_[:4, 6:12]
    for got, expected in ((y, clean[0][0]), (dx, clean[1])):
        np.testing.assert_array_equal(got[others], expected[others])
    for got, expected in ((new_state, clean[0][1]), (dstate, clean[4])):
        np.testing.assert_array_equal(got[::2], expected[::2])


@pytest.mark.edges
@pytest.mark.usefixtures("formula_or_kernel")
def test_traced_lengths_that_do_not_fit_spoil_that_sequence_and_the_later_ones():
    arrays = inputs([9], 3, 3, 5)
    f = jax.jit(lambda lengths: both_ways(partial(conv, lengths=lengths))(*arrays))
    (good_y, good_state), *_ = f(np.array([4, 2, 1]))
    for lengths in ([4, -1, 1], [4, 6, 0], [4, 2**31 - 1, 2**31 - 1]):
        (y, state), dx, dweight, dbias, dstate = f(np.array(lengths))
        np.testing.assert_array_equal(y[:4], good_y[:4])
        np.testing.assert_array_equal(state[0], good_state[0])
        assert all(
            np.isnan(a).all() for a in (y[4:], state[1:], dx[4:], dweight, dbias, dstate[1:])
        )


@pytest.mark.parametrize(
    ("position", "array", "message"),
    [
        (0, np.ones((3, 5), np.float32), r"without lengths, x must have shape \[B, L, C\]"),
        (1, np.ones((0, 5), np.float32), "at least one tap"),
        (1, np.ones((5, 1, 4), np.float32), r"weight must have shape \[W, C\]"),
        (2, np.ones(4, np.float32), "bias must have shape"),
        (3, np.ones((1, 4, 5), np.float32), r"initial_state must have shape \(1, 3, 5\)"),
        (3, np.ones((1, 3, 5), np.float16), "initial_state must have the dtype of x"),
    ],
)
def test_a_bad_argument_is_named(position, array, message):
    arrays = inputs([1, 3], 1, 4, 5)
    arrays[position] = array
    with pytest.raises((TypeError, ValueError), match=message):
        conv(*arrays)
