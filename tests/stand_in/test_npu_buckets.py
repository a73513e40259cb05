"""A new length compiles nothing, and gives the results of a call that is not padded."""

from functools import partial

import jax
import pytest
import torch
import torch_npu

from npujax.torch._bridge import buckets, in_jax

pytestmark = pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")
TRIANGLE = torch.ones(2048, 2048, dtype=bool).triu(1).npu()


def rand(*shape, dtype=torch.float32):
    return torch.randn(shape).to("npu", dtype).requires_grad_()


def flags(*shape):
    return (torch.rand(shape) < 0.3).npu()


def ids(high, *shape):
    return torch.randint(high, shape).npu()


def attention(layout, queries, keys, batch=3, backward=False, v2=False, **options):
    def shape(tokens, heads):
        sizes = {"B": batch, "S": tokens, "T": tokens, "N": heads, "D": 4, "H": 4 * heads}
        return [sizes[letter] for letter in layout]

    arrays = rand(*shape(queries, 4)), rand(*shape(keys, 2)), rand(*shape(keys, 2))
    if v2:
        options |= {"query_rope": rand(*shape(queries, 4)), "key_rope": rand(*shape(keys, 2))}
    suffix = "_v2" if v2 else ""
    if not backward:
        return f"npu_fusion_attention{suffix}", [*arrays, 4, layout], options
    out, largest, total, *_ = getattr(torch_npu, f"npu_fusion_attention{suffix}")(
        *arrays, 4, layout, **options
    )
    options |= {"attention_in": out.detach(), "softmax_max": largest, "softmax_sum": total}
    inputs = [array.detach() for array in arrays]
    options = {k: v.detach() if torch.is_tensor(v) else v for k, v in options.items()}
    return f"npu_fusion_attention_grad{suffix}", [*inputs, out.detach().sin(), 4, layout], options


def packed(n, **options):
    ends = [*range(2, n, 5), n]
    return attention("TND", n, n, actual_seq_qlen=ends, actual_seq_kvlen=ends, **options)


def grouped(x, weight, rows, group_type):
    ends = torch.tensor([2, rows]).npu()
    options = {"group_list": ends, "group_type": group_type, "split_item": 2}
    return "npu_grouped_matmul", [[x.detach()], [weight.detach()]], options


def streams(n):
    return rand(2, n, 4, 16, dtype=torch.half)


def mhc_pre(n, rows, groups):
    arrays = streams(n), rand(rows, 64), rand(groups), rand(rows)
    return "npu_mhc_pre", arrays, {"norm_eps": 0, "out_flag": 1}


# From a length: an operator's name, and its arguments by position and by keyword.
CALLS = {
    "rms_norm": lambda n: ("npu_rms_norm", [rand(2, n, 8), rand(8), 0], {}),
    "add_rms_norm": lambda n: (
        "npu_add_rms_norm",
        [t.detach() for t in (rand(n, 8), rand(n, 8), rand(8))],
        {},
    ),
    "rms_norm_backward": lambda n: (
        "npu_rms_norm_backward",
        [rand(n, 8), rand(n, 8), rand(8), rand(n, 1)],
        {},
    ),
    "swiglu": lambda n: ("npu_swiglu", [rand(2, n, 8)], {}),
    "geglu, first axis": lambda n: ("npu_geglu", [rand(8, 2, n), 0, 0], {}),
    "swiglu_backward": lambda n: ("npu_swiglu_backward", [rand(n, 2, 3), rand(n, 4, 3), 1], {}),
    "gelu": lambda n: ("npu_gelu", [rand(3, n)], {}),
    "rotary": lambda n: (
        "npu_rotary_mul",
        [rand(2, 3, n, 4), rand(2, 1, n, 4), rand(2, 1, n, 4)],
        {},
    ),
    "linear": lambda n: ("npu_linear", [rand(n, 8), rand(3, 8), rand(3)], {}),
    "linear_backward": lambda n: ("npu_linear_backward", [rand(n, 3), rand(n, 8), rand(3, 8)], {}),
    "mean loss": lambda n: ("npu_cross_entropy_loss", [rand(n, 8), ids(8, n)], {}),
    "each loss": lambda n: ("npu_cross_entropy_loss", [rand(n, 8), ids(8, n), None, "none", 3], {}),
    "permute": lambda n: ("npu_moe_token_permute", [rand(n, 8), ids(4, n, 3), 3 * n], {}),
    "unpermute": lambda n: (
        "npu_moe_token_unpermute",
        [rand(3 * n, 8), torch.randperm(3 * n).npu(), rand(n, 3), False, (n, 8)],
        {},
    ),
    "grouped rows": lambda n: grouped(rand(n, 8), rand(2, 8, 3), n, 0),
    "grouped sums": lambda n: grouped(rand(n, 8).T, rand(n, 3), n, 2),
    "softmax": lambda n: (
        "npu_scaled_masked_softmax",
        [rand(2, 2, n, n + 32), flags(n, 1).expand(n, n + 32), -2],
        {},
    ),
    "causal softmax": lambda n: (
        "npu_scaled_masked_softmax",
        [rand(1, 2, n + 32, n + 32) - 1e4, flags(1), 1, True],
        {},
    ),
    "sinkhorn": lambda n: (
        "npu_mhc_sinkhorn",
        [rand(2, n, 4, 4)],
        {"eps": 1e-6 * n, "out_flag": 1},
    ),
    "mhc_pre": lambda n: mhc_pre(n, 24, 3),
    "mhc_pre without h_res": lambda n: mhc_pre(n, 8, 2),
    "mhc_post": lambda n: (
        "npu_mhc_post",
        [streams(n), rand(2, n, 4, 4), rand(2, n, 16, dtype=torch.half), rand(2, n, 4)],
        {},
    ),
    "dropout": lambda n: attention(
        "BSND", n, n + 3, keep_prob=0.5, atten_mask=TRIANGLE, sparse_mode=3
    ),
    "stored dropout": lambda n: attention(
        "SBH", n, n, keep_prob=0.5, dropout_mask=ids(256, 128 + n).byte().repeat(6)
    ),
    "bias and sink": lambda n: attention(
        "BNSD", n, n, n - 8, pse=rand(1, 4, n, n), sink=rand(4), atten_mask=flags(n, n)
    ),
    "ropes": lambda n: attention("BSH", 1, n, v2=True, atten_mask=flags(3, 1, 1, n)),
    "packed": lambda n: packed(n, keep_prob=0.5, atten_mask=TRIANGLE, sparse_mode=2),
    "packed with a mask": lambda n: packed(n, atten_mask=flags(n, n)),
    "attention_grad": lambda n: attention(
        "BSND", n, n, backward=True, v2=True, pse=rand(3, 4, 1, n), sink=rand(4)
    ),
    "packed attention_grad": lambda n: packed(n, backward=True, keep_prob=0.5, seed=7),
}


def weighted_sum(x):
    return x.flatten() @ torch.arange(x.numel(), device="npu").cos()


def run(case, length, order=1):
    """The results and their gradients."""
    torch.manual_seed(length)
    name, args, options = CALLS[case](length)
    results = getattr(torch_npu, name)(*args, **options)
    results = list(results) if isinstance(results, tuple | list) else [results]
    inputs = [a for a in (*args, *options.values()) if getattr(a, "requires_grad", False)]
    newest = results
    for remaining in reversed(range(order if inputs else 0)):
        loss = sum(
            weighted_sum(r.float().sin()) for r in newest if getattr(r, "requires_grad", False)
        )
        newest = torch.autograd.grad(loss, inputs, create_graph=remaining > 0, allow_unused=True)
        results += newest
    return results


def assert_equal_but_for_the_order_of_sums(got, expected):
    for a, b in zip(got, expected, strict=True):
        if not torch.is_tensor(b):
            assert a == b
            continue
        assert a.is_contiguous() and a.untyped_storage().nbytes() == a.nbytes
        scale = b.abs().max().item() if b.numel() and b.is_floating_point() else 0
        unit = 1e-3 if b.dtype == torch.half else 2e-6
        torch.testing.assert_close(a, b, rtol=0, atol=unit * scale)


@pytest.mark.parametrize("case", CALLS)
def test_padding_changes_no_result_and_a_new_length_compiles_nothing(case, monkeypatch):
    monkeypatch.setattr(buckets, "_EXACT_SIZES", 0)
    monkeypatch.setattr(buckets, "_exact", buckets.defaultdict(list))
    jax.clear_caches()
    run(case, 13)
    compiled = in_jax._compiled
    padded = run(case, 14)
    assert in_jax._compiled == compiled
    monkeypatch.setattr(buckets, "choose", lambda *arguments: None)
    assert_equal_but_for_the_order_of_sums(padded, run(case, 14))
    assert in_jax._compiled > compiled


# These have a first derivative, and each fills its padding with something other than zeros.
@pytest.mark.parametrize("case", ["rms_norm", "unpermute", "dropout", "softmax", "causal softmax"])
def test_second_derivatives(case, monkeypatch):
    plain = run(case, 9, order=2)
    monkeypatch.setattr(buckets, "_EXACT_SIZES", 0)
    monkeypatch.setattr(buckets, "_exact", buckets.defaultdict(list))
    assert_equal_but_for_the_order_of_sums(run(case, 9, order=2), plain)


def test_the_softmaxs_second_derivative_is_pytorchs_at_each_length():
    def second_derivative(softmax, x):
        (first,) = torch.autograd.grad(softmax(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].cpu()

    for length in (33, 34, 35):
        x, hidden = torch.randn(1, 3, 2, length), torch.rand(2, length) < 0.3
        ours = partial(torch_npu.npu_scaled_masked_softmax, mask=hidden.npu())
        got = second_derivative(ours, x.npu().requires_grad_())
        expected = second_derivative(
            lambda x, hidden=hidden: x.masked_fill(hidden, -1e4).softmax(-1),
            x.double().requires_grad_(),
        )
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=1e-6 * expected.abs().max())


def test_a_short_dropout_mask_is_refused_at_each_length():
    for length in (33, 34, 35):
        bits = ids(256, 12 * length**2 // 8 - 1).byte()
        name, args, options = attention("BSND", length, length, keep_prob=0.5, dropout_mask=bits)
        with pytest.raises(RuntimeError, match=f"a bit for each of the {12 * length**2} weights"):
            getattr(torch_npu, name)(*args, **options)


def test_the_first_two_lengths_are_not_padded_and_errors_give_the_users_shapes(monkeypatch):
    padded, pad = set(), buckets.Buckets.pad

    def spy(self, tensor, side):
        padded.add(len(tensor))
        return pad(self, tensor, side)

    monkeypatch.setattr(buckets.Buckets, "pad", spy)
    for rows in (3, 4, 5, 3, 4):
        torch_npu.npu_swiglu(rand(rows, 22))
    assert padded == {5}
    for rows in (3, 4, 5):
        with pytest.raises(RuntimeError, match=rf"got \({rows}, 23\)"):
            torch_npu.npu_swiglu(rand(rows, 23))
        with pytest.raises(RuntimeError, match=rf"grad must have shape \({rows}, 2\)"):
            torch_npu.npu_linear_backward(rand(128, 2), rand(rows, 8), rand(2, 8))


def test_programs_are_bounded_where_nothing_can_be_padded(monkeypatch):
    monkeypatch.setattr(in_jax, "MOST_PROGRAMS", 4)
    for width in range(1, 20):
        torch_npu.npu_rms_norm(rand(width), rand(width))
    assert len(jax.devices("cpu")[0].client.live_executables()) <= 4
