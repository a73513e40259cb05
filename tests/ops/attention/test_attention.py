"""`attention` and `packed_attention`. Ascend's forms are in `test_fusion.py`."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npujax
from npujax import reference
from npujax._ops.attention.known import Window
from npujax._ops.attention.stages import stages
from tests.helpers import (
    assert_near,
    assert_rounded_once,
    bits,
    f64,
    in_pytorch,
    normal,
    quick_and_slow,
    run_python,
    torch,
    with_gradients,
)


def torch_attention(query, key, value, bias, sink, scale, seen, kept=1.0, cap=None):
    """`(out, lse)`, where `seen` says which keys each query sees."""
    key, value = (a.repeat_interleave(query.shape[-2] // a.shape[-2], -2) for a in (key, value))
    logits = scale * torch.einsum("...qhd,...khd->...hqk", query, key)
    logits = (logits if cap is None else cap * torch.tanh(logits / cap)) + bias
    logits = logits.masked_fill(~torch.as_tensor(seen), -torch.inf)
    logits = torch.cat([logits, sink[:, None, None].expand(*logits.shape[:-1], 1)], -1)
    weights = logits.softmax(-1)[..., :-1] * torch.as_tensor(kept)
    return torch.einsum("...hqk,...khd->...qhd", weights, value), logits.logsumexp(-1).mT


def in_window(queries, keys, left=np.inf, right=np.inf, shift=0):
    return np.array(
        [[-left <= j - i - shift <= right for j in range(keys)] for i in range(queries)], bool
    ).reshape(queries, keys)


def inputs(lead, queries, keys, heads=4, key_heads=2, width=5, value_width=3, dtype=np.float32):
    shapes = (queries, heads, width), (keys, key_heads, width), (keys, key_heads, value_width)
    return [normal(seed, (*lead, *shape), dtype) for seed, shape in enumerate(shapes)]


def check(f, arrays, seen, bias_shape=None, kept=1.0, cap=None):
    """Results and gradients. `f` takes the arrays, a bias if there is one, `sink` and `scale`."""
    query, _, value = arrays
    dtype, wide = query.dtype, np.float64 if query.dtype == np.float64 else np.float32
    bias = normal(3, bias_shape, dtype) if bias_shape else np.zeros((), dtype)
    arguments = *arrays, bias, normal(4, query.shape[-2]), wide(query.shape[-1] ** -0.5)
    grads = (
        normal(5, (*query.shape[:-1], value.shape[-1]), dtype),
        normal(6, query.shape[:-1], wide),
    )

    def ours(query, key, value, bias, sink, scale):
        biases = {"bias": bias} if bias_shape else {}
        return f(query, key, value, **biases, sink=sink, scale=scale, return_residual=True)

    got = with_gradients(ours, grads, *arguments)
    exact = in_pytorch(partial(torch_attention, seen=seen, kept=kept, cap=cap), grads, *arguments)
    assert [a.dtype for a in jax.tree.leaves(got)] == [dtype, wide, *(a.dtype for a in arguments)]
    # On accelerators the weights are rounded. The backward pass reads the rounded result.
    assert_near(got[: 5 if bias_shape else 4], exact[: 5 if bias_shape else 4], 8, True)
    # The last two are sums over all queries, whose terms cancel.
    (out, lse), (dout, dlse), sink = exact[0], map(f64, grads), f64(arguments[4])
    sinks_share, eps = np.exp(sink - lse), float(jnp.finfo(dtype).eps)
    query_axes = tuple(range(lse.ndim - 1))
    through_out = (sinks_share * np.abs(dout * out).sum(-1)).sum(query_axes)
    through_lse = (sinks_share * np.abs(dlse)).sum(query_axes)
    assert_rounded_once(got[5], exact[5], through_out + through_lse, extra=eps * through_out)
    # The scale's gradient is `query . dquery / scale`.
    terms = np.abs(f64(query) * exact[1]).sum() / arguments[-1]
    from_rounded_out = 8 * eps * np.sqrt(query.size) if dtype != wide else 0
    assert_rounded_once(got[6], exact[6], terms, extra=from_rounded_out)


def test_the_reference_is_pytorchs_and_jaxs():
    arrays, bias = inputs((2,), 7, 7, value_width=5), normal(3, (1, 4, 7, 7))
    query, key, value = (torch.tensor(f64(a)).transpose(1, 2) for a in arrays)
    sdpa = partial(
        torch.nn.functional.scaled_dot_product_attention, query, key, value, enable_gqa=True
    )
    assert_near(
        reference.attention(*arrays, bias), sdpa(torch.tensor(f64(bias))).transpose(1, 2).numpy(), 4
    )
    assert_near(
        reference.attention(*arrays, is_causal=True),
        sdpa(is_causal=True).transpose(1, 2).numpy(),
        4,
    )
    with jax.numpy_rank_promotion("allow"):
        windowed = jax.nn.dot_product_attention(*arrays, local_window_size=(2, 1))
    assert_near(windowed, reference.attention(*arrays, local_window_size=(2, 1)), 4)


@pytest.mark.edges
@pytest.mark.usefixtures("any_form")
def test_any_values_with_everything_at_once(dtype):
    mask = normal(7, (2, 1, 21, 30)) > -1
    options = {"mask": mask, "local_window_size": (11, 2), "align": "bottom_right"}
    seen = mask & in_window(21, 30, 11, 2, shift=9)
    check(
        partial(npujax.attention, **options), inputs((2,), 21, 30, dtype=dtype), seen, (4, 21, 30)
    )


WINDOWS = [
    ({}, {}),
    ({"is_causal": True}, {"right": 0}),
    ({"is_causal": True, "align": "bottom_right"}, {"right": 0, "shift": -3}),
    ({"local_window_size": 1}, {"left": 1, "right": 1}),
    ({"local_window_size": [-1, None]}, {"left": -1}),
    ({"local_window_size": (3, -2), "is_causal": True}, {"left": 3, "right": -2}),
    ({"local_window_size": (2**40, 2**31 - 1), "align": "bottom_right"}, {}),
    ({"local_window_size": (-(2**40), 0)}, {"left": -99}),
]


@pytest.mark.parametrize(("options", "window"), WINDOWS)
@pytest.mark.usefixtures("implementation")
def test_each_window_and_the_queries_that_see_nothing(options, window):
    arrays, seen = inputs((), 9, 6), in_window(9, 6, **window)
    tensors = [torch.tensor(f64(a)) for a in (*arrays, 0, np.full(4, -np.inf))]
    out, lse = torch_attention(*tensors, 5**-0.5, seen)
    for module in (npujax, reference):
        got = module.attention(*arrays, **options, return_residual=True)
        assert_near(got, (out.nan_to_num().numpy(), lse.numpy()), 4)


@pytest.mark.edges
@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 300, 8, 1, 16, 16),
        (63, 95, 1, 1, 1, 1),
        (65, 97, 3, 3, 17, 15),
        (530, 520, 6, 2, 80, 33),
    ],
)
@pytest.mark.usefixtures("implementation")
def test_sizes_around_each_strip_and_block(sizes):
    queries, keys, *_ = sizes
    f = partial(npujax.attention, is_causal=True, local_window_size=150, align="bottom_right")
    check(f, inputs((1,), *sizes), in_window(queries, keys, 150, 0, keys - queries))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(100,), (260, 1), (2, 1, 1, 100), (2, 4, 260, 100)])
@pytest.mark.usefixtures("formula_or_kernel")
def test_each_way_to_share_a_bias_and_a_mask(shape):
    mask = normal(7, shape) > -0.5
    check(partial(npujax.attention, mask=mask), inputs((2,), 260, 100), mask, shape)


@pytest.mark.usefixtures("implementation")
def test_a_query_that_sees_nothing_has_no_gradient_and_a_finite_fill_is_no_mask():
    bias = np.array([0, -np.inf, -1e30], np.float32)[:, None]
    query, key, value = inputs((), 3, 4, 1, 1)
    f = partial(npujax.attention, return_residual=True)
    grads = jnp.ones((3, 1, 3)), jnp.ones((3, 1))
    (out, lse), dquery, *others = with_gradients(f, grads, query, key, value, bias)
    assert not out[1].any() and lse[1] == -np.inf and not dquery[1].any()
    assert_near(out[2], f64(value).mean(0), 2)
    assert all(np.isfinite(gradient).all() for gradient in others)
    np.testing.assert_allclose(
        others[1].sum(0), 2, rtol=1e-6
    )  # Two queries' weights sum to 1 each.


def packed_seen(query_lengths, key_lengths, shape, corner):
    seen, top, left = np.zeros(shape, bool), 0, 0
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        seen[top : top + queries, left : left + keys] = corner(queries, keys)
        top, left = top + queries, left + keys
    return seen


@pytest.mark.edges
@pytest.mark.parametrize(
    ("query_lengths", "key_lengths"),
    quick_and_slow(
        [([2, 0, 5, 3], [4, 3, 2, 0]), ([100, 1, 170], [90, 120, 7])], ([2, 0, 5, 3], [4, 3, 2, 0])
    ),
)
@pytest.mark.usefixtures("implementation")
def test_any_packed_sequences_attend_within_themselves(query_lengths, key_lengths):
    shape, mask = (sum(query_lengths) + 2, sum(key_lengths) + 3), normal(7, (171, 120)) > -1
    options = {"query_lengths": query_lengths, "key_lengths": key_lengths, "mask": mask}
    options |= {"is_causal": True, "align": "bottom_right"}

    def corner(queries, keys):
        return mask[:queries, :keys] & in_window(queries, keys, right=0, shift=keys - queries)

    arrays, seen = inputs((), *shape), packed_seen(query_lengths, key_lengths, shape, corner)
    check(partial(npujax.packed_attention, **options), arrays, seen)
    exact = reference.attention(*arrays, mask=seen, return_residual=True)
    assert_near(reference.packed_attention(*arrays, **options, return_residual=True), exact, 4)


@pytest.mark.edges
@pytest.mark.usefixtures("implementation")
def test_padding_may_hold_nan_and_traced_lengths_that_do_not_fit_give_nan():
    clean = [normal(3, (9, 4, 3)), *inputs((), 9, 9)]
    dirty = [np.concatenate([a[:6], np.full_like(a[6:], np.nan)]) for a in clean]

    @jax.jit
    def run(lengths, *arrays):
        return with_gradients(partial(npujax.packed_attention, query_lengths=lengths), *arrays)

    expected = run(jnp.array([2, 0, 4]), *clean)
    assert not any(a[6:].any() for a in expected)
    jax.tree.map(np.testing.assert_array_equal, run(jnp.array([2, 0, 4]), *dirty), expected)
    for lengths in ([2, -7, 4], [2, 2**31 - 1, 5], [2, 8, 0], [2, 7, 1], [2, 7, -1]):
        for got, exact in zip(run(jnp.array(lengths), *dirty), expected, strict=True):
            np.testing.assert_array_equal(got[:2], exact[:2])
            assert np.isnan(got[2:]).all()


@pytest.mark.usefixtures("formula_or_kernel")
def test_a_traced_sequence_that_passes_the_masks_edge_or_the_keys_spoils_no_earlier_one():
    arrays, mask = inputs((), 7, 7), np.tri(3, dtype=bool)
    attend = jax.jit(npujax.packed_attention)
    expected = reference.packed_attention(*arrays, [2, 4, 1], mask=np.tri(4, dtype=bool))
    expected[2:6] = np.nan
    assert_near(attend(*arrays, np.array([2, 4, 1]), mask=mask), expected, 4)
    expected[2:] = np.nan
    assert_near(attend(*arrays, np.array([2, 4, 1]), np.array([2, 6, 1]), mask=mask), expected, 4)


@pytest.mark.parametrize("scale", [None, 0.1])
@pytest.mark.usefixtures("one_of_each_form")
def test_a_feature_that_is_large_in_every_key_does_not_spoil_bfloat16_gradients(scale):
    query, grad, key, value = (normal(i, (n, 2, 64)) for i, n in enumerate([40, 40, 300, 300]))
    query[..., 0], key[..., 0] = 512, -2048
    arrays = [array.astype(jnp.bfloat16) for array in (grad, query, key, value)]

    def plain(query, key, value):
        logits = (scale or 1 / 8) * torch.einsum("qhd,khd->hqk", query, key)
        return torch.einsum("hqk,khd->qhd", logits.softmax(-1), value)

    got = with_gradients(partial(npujax.attention, scale=scale), *arrays)
    for ours, exact in zip(got, in_pytorch(plain, *arrays), strict=True):
        assert np.linalg.norm(f64(ours) - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.usefixtures("implementation")
def test_nan_in_padding_does_not_reach_the_sink():
    clean = [normal(3, (9, 4, 3)), *inputs((), 9, 9)]
    dirty = [np.concatenate([a[:6], np.full_like(a[6:], np.nan)]) for a in clean]
    sink, seen = normal(4, 4), packed_seen([2, 4], [2, 4], (9, 9), lambda *_: True)

    def ours(query, key, value, sink):
        return npujax.packed_attention(query, key, value, [2, 4], sink=sink)

    def theirs(query, key, value, sink):
        return torch_attention(query, key, value, 0, sink, 5**-0.5, seen)[0]

    assert_near(with_gradients(ours, *dirty, sink), in_pytorch(theirs, *clean, sink), 8)


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
@pytest.mark.usefixtures("implementation")
def test_a_query_that_sees_no_key_may_hold_nan(hidden_by):
    seen = np.ones((4, 5, 21), bool)
    seen[:, 1], seen[2, 3], seen[:, 4, :20] = False, False, False
    hiding = {"mask": seen, "bias": np.where(seen, 0, -np.inf).astype(np.float32)}[hidden_by]
    grad, (query, key, value), sink = normal(3, (5, 4, 3)), inputs((), 5, 21), normal(4, 4)
    dirty = [np.where(seen.any(-1).T[..., None], a, np.nan) for a in (grad, query)]

    def ours(query, key, value, sink):
        return npujax.attention(query, key, value, sink=sink, **{hidden_by: hiding})

    def theirs(query, key, value, sink):
        return torch_attention(query, key, value, 0, sink, 5**-0.5, seen)[0]

    exact = in_pytorch(theirs, grad, query, key, value, sink)
    assert_near(with_gradients(ours, *dirty, key, value, sink), exact, 8)
    got = reference.attention(dirty[1], key, value, sink=sink, **{hidden_by: hiding})
    assert_near(got, exact[0], 8)


@pytest.mark.parametrize("spoiled", ["grad", "query", "key", "value"])
@pytest.mark.usefixtures("each_kernel")
def test_an_infinity_stays_in_its_packed_sequence(spoiled):
    names, lengths = ["grad", "query", "key", "value"], [3, 100, 1, 0, 20]
    clean = [normal(3, (127, 4, 3)), *inputs((), 127, 127)]
    run = jax.jit(partial(with_gradients, partial(npujax.packed_attention, query_lengths=lengths)))
    for begin, end in [(0, 3), (3, 103), (103, 104)]:
        dirty = [array.copy() for array in clean]
        dirty[names.index(spoiled)][[begin, end - 1]] = np.inf
        got, others = run(*dirty), np.r_[:begin, end:127]
        assert not all(np.isfinite(array).all() for array in got)
        for array, expected in zip(got, run(*clean), strict=True):
            np.testing.assert_array_equal(np.asarray(array)[others], np.asarray(expected)[others])


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -1e20, 1e20])
def test_a_row_of_huge_logits_gives_the_mean_of_the_values(fill):
    query, key, value = np.zeros((1, 1, 1)), np.zeros((4, 1, 1)), np.ones((4, 1, 1))
    for module in (npujax, reference):
        assert module.attention(query, key, value, np.full((1, 4), fill, np.float32)).item() == 1


def test_new_lengths_compile_nothing_and_wrong_ones_are_refused(caplog):
    f = partial(npujax.packed_attention, *inputs((), 9, 9))
    f([4, 5])
    with jax.log_compiles():
        f((0, 3), np.array([8, 1], np.int16))
    assert not caplog.messages
    for lengths in ([5, 5], [-1, 3], np.array([2**32, 1])):
        with pytest.raises(ValueError, match="query_lengths"):
            f(lengths)
    with pytest.raises(ValueError, match="mask must cover the longest"):
        f([4, 5], mask=np.ones((5, 4), bool))


def kept_share(f, lead, queries, keys, heads):
    """What dropout multiplies each weight by, read off with values that are an identity."""
    query, key = jnp.zeros((*lead, queries, heads, 1)), jnp.zeros((*lead, keys, 1, 1))
    value = key + jnp.eye(keys).reshape(*[1] * len(lead), keys, 1, keys)
    out, lse = f(query, key, value, return_residual=True)
    return (f64(out) * np.exp(f64(lse))[..., None]).swapaxes(-2, -3)


@pytest.mark.edges
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.usefixtures("implementation")
@pytest.mark.slow
def test_any_dropout_is_the_same_in_both_passes_and_in_the_formula(packed):
    options = {"dropout_rate": 0.25, "dropout_key": jax.random.key(1)}
    f, lead, seen = partial(npujax.attention, **options), (2,), np.ones((70, 100), bool)
    if packed:
        lengths = {"query_lengths": [30, 40], "key_lengths": [99, 1]}
        f, lead = partial(npujax.packed_attention, **lengths, **options), ()
        seen = packed_seen(*lengths.values(), (70, 100), lambda *_: True)
    with npujax.kernels(False):
        kept = np.round(0.75 * kept_share(f, lead, 70, 100, 4))
    assert set(kept.ravel()) == {0, 1}
    assert kept[..., seen].mean() == pytest.approx(0.75, abs=0.015)
    check(f, inputs(lead, 70, 100), seen, kept=kept / 0.75)


def test_dropout_follows_its_key():
    f = partial(npujax.attention, *inputs((), 9, 9), dropout_rate=0.5)
    first, again, other = (
        f(dropout_key=k) for k in (jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2))
    )
    assert (bits(first) == bits(again)).all() and (bits(first) != bits(other)).any()
    with pytest.raises(ValueError, match="dropout_key"):
        f()


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.usefixtures("one_of_each_form")
def test_memory_is_linear(packed):
    def temporaries(tokens):
        def total(arrays, lengths):
            f = npujax.attention
            if packed:
                f = partial(npujax.packed_attention, query_lengths=lengths)
            return f(*arrays, is_causal=True, sink=jnp.ones(2)).sum()

        arrays = [jax.ShapeDtypeStruct((tokens, 2, 16), jnp.float32)] * 3
        compiled = jax.jit(jax.grad(total)).lower(arrays, jnp.ones(3, int)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(4 * 4099) < 4.5 * temporaries(4099)


LONG = """
import re, pathlib, jax, npujax
arrays = [jax.numpy.full((1, 16384, 8, 128), i / 8) for i in range(1, 4)]
loss = lambda *arrays: npujax.attention(*arrays, is_causal=True).sum()
print(jax.jit(jax.grad(loss, (0, 1, 2)))(*arrays)[2][0, -1, 0, 0] * 16384)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.usefixtures("default_choice")
def test_16384_tokens_and_their_gradients_fit_in_a_gigabyte():
    done = run_python("-c", LONG, PJRT_NPROC="2")
    assert done.returncode == 0, done.stderr
    last_weight, peak_kibibytes = map(float, done.stdout.split())
    assert last_weight == pytest.approx(1, rel=1e-3) and peak_kibibytes * 1024 < 1e9


@pytest.mark.edges
@pytest.mark.usefixtures("any_form")
def test_a_mask_and_a_bias_of_one_column_serve_every_key():
    mask = normal(7, (2, 1, 21, 1)) > -1
    seen = mask & in_window(21, 130, right=100)
    f = partial(npujax.attention, mask=mask, local_window_size=(None, 100))
    check(f, inputs((2,), 21, 130), seen, (4, 21, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "keys", "window", "shift"),
    [(1300, 1300, (None, 0), 0), (800, 1100, (70, 3), 300), (1030, 600, (-200, None), 0)],
)
def test_blocks_that_skip_hidden_keys(queries, keys, window, shift):
    mask, align = normal(7, (queries, keys)) > -1, "bottom_right" if shift else "top_left"
    sides = [np.inf if side is None else side for side in window]
    f = partial(npujax.attention, mask=mask, local_window_size=window, align=align)
    seen = mask & in_window(queries, keys, *sides, shift)
    with npujax.kernels(False):
        check(f, inputs((1,), queries, keys, 2, 1), seen, (1, keys))


@pytest.mark.parametrize(
    ("window", "share"), [(Window(), 1), (Window(right=0), 5 / 8), (Window(256, 0), 1 / 8)]
)
def test_the_share_of_the_logits_that_the_formula_computes(window, share):
    planned = stages(window, 4096, 4096, 256)
    assert sum(stage.blocks * stage.size * stage.key_count for stage in planned) == share * 4096**2


@given(
    queries=st.integers(0, 40),
    keys=st.integers(1, 40),
    left=st.none() | st.integers(-45, 45),
    right=st.none() | st.integers(-45, 45),
)
@settings(max_examples=300)
def test_any_stages_hold_every_query_and_every_key_that_it_sees(queries, keys, left, right):
    seen = in_window(queries, keys, *(np.inf if side is None else side for side in (left, right)))
    covered = 0
    for stage in stages(Window(left, right), queries, keys, 4):
        for first in stage.first + stage.size * np.arange(stage.blocks):
            assert first == covered
            first_key = 0 if left is None else np.clip(first - left, 0, keys - stage.key_count)
            seen[first : first + stage.size, first_key : first_key + stage.key_count] = False
            covered += stage.size
    assert covered == queries and not seen.any()
