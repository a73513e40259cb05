"""The transformer's operators on `npu` tensors: autograd, dropout and the card's limits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.utils.checkpoint import checkpoint

from npujax._ops.attention import fusion

HALF, BF16 = torch.float16, torch.bfloat16
TRIANGLE = torch.ones(2048, 2048, dtype=bool).triu(1).npu()
LABELS, POSITIONS = torch.tensor([3, 0, 2]), torch.tensor([4, 0, 2, 5, 1, 3])
HIDDEN = torch.arange(32) % 3 == 0


def npu(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to("npu", dtype)


def causal_attention(query, key, value, pse, sink):
    logits = 0.5 * (query @ key.mT + pse)
    logits = logits.masked_fill(torch.ones(5, 5, dtype=bool).triu(1), -torch.inf)
    logits = torch.cat([logits, sink[:, None, None].expand(2, 3, 5, 1)], -1)
    return logits.softmax(-1)[..., :-1] @ value


def packed_attention(query, key, value):
    parts = zip(*(a.transpose(0, 1).split([2, 3], 1) for a in (query, key, value)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(*p, scale=1) for p in parts], 1).transpose(
        0, 1
    )


ENDS = {"actual_seq_qlen": (2, 5), "actual_seq_kvlen": list(torch.tensor([2, 5]))}
# Each operator's call, the same in PyTorch, and the shapes of the arguments.
CALLS = {
    "rms_norm": (
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, 0.1),
        lambda x, gamma: F.rms_norm(x, gamma.shape, gamma, 0.1),
        [(3, 2, 5), (2, 5)],
    ),
    "swiglu": (
        lambda x: torch_npu.npu_swiglu(x.T, 0),
        lambda x: F.silu(x.T[:2]) * x.T[2:],
        [(3, 4)],
    ),
    "geglu": (lambda x: torch_npu.npu_geglu(x, 0, 0), lambda x: x[:2] * F.gelu(x[2:]), [(4, 3)]),
    "gelu": (
        partial(torch_npu.npu_gelu, approximate="tanh"),
        partial(F.gelu, approximate="tanh"),
        [(5,)],
    ),
    "fast_gelu": (torch_npu.fast_gelu, lambda x: x * torch.sigmoid(1.702 * x), [(5,)]),
    "rotary_mul": (
        torch_npu.npu_rotary_mul,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin,
        [(2, 3, 4), (1, 3, 4), (1, 3, 4)],
    ),
    "attention": (
        lambda q, k, v, pse, sink: torch_npu.npu_fusion_attention(
            q, k, v, 3, "BNSD", pse, None, TRIANGLE, 0.5, sparse_mode=2, sink=sink
        ),
        causal_attention,
        [(2, 3, 5, 4), (2, 1, 5, 4), (2, 1, 5, 2), (1, 3, 5, 5), (3,)],
    ),
    "packed attention": (
        lambda *qkv: torch_npu.npu_fusion_attention_v2(*qkv, 2, "TND", **ENDS),
        packed_attention,
        [(5, 2, 4)] * 3,
    ),
    "softmax": (
        lambda x: torch_npu.npu_scaled_masked_softmax(x, HIDDEN.npu(), 2),
        lambda x: (2 * x).masked_fill(HIDDEN, -10000).softmax(-1),
        [(1, 1, 2, 32)],
    ),
    "permute": (
        lambda x: torch_npu.npu_moe_token_permute(
            x, torch.tensor([[2, 0], [1, 2], [0, 1]]).npu(), -1
        ),
        lambda x: x[[0, 2, 1, 2, 0]],
        [(3, 4)],
    ),
    "unpermute": (
        lambda x, probs: torch_npu.npu_moe_token_unpermute(
            x, POSITIONS.npu(), probs, False, (3, 4)
        ),
        lambda x, probs: (x[POSITIONS].view(3, 2, 4) * probs[..., None]).sum(1),
        [(6, 4), (3, 2)],
    ),
    "cross_entropy": (
        lambda x: torch_npu.npu_cross_entropy_loss(x, LABELS.npu()),
        lambda x: F.cross_entropy(x, LABELS)[None],
        [(3, 5)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_two_orders_of_gradients_follow_pytorch(name):
    ours, theirs, shapes = CALLS[name]

    def run(f, tensors):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y = f(*(t.requires_grad_() for t in tensors))
        y, *others = y if isinstance(y, tuple) else (y,)
        assert not any(getattr(other, "requires_grad", False) for other in others)
        first = torch.autograd.grad(y.sin().sum(), tensors, retain_graph=True)
        again = torch.autograd.grad(y.sin().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in again), tensors)
        return [t.detach().cpu().float() for t in (y, *first, *again, *second)]

    tensors = [npu(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    exact = run(theirs, [t.cpu().double() for t in tensors])
    torch.testing.assert_close(run(ours, tensors), exact, rtol=1e-5, atol=1e-5)


def test_attentions_backward_pass_uses_the_saved_results(monkeypatch):
    query = npu(1, 5, 8).requires_grad_()
    out = torch_npu.npu_fusion_attention(query, query, query, 2, "BSH")[0]
    monkeypatch.delattr(fusion, "forward")
    out.sum().backward(retain_graph=True)
    assert query.grad.abs().sum() > 0
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.mul_(2).sum().backward()


def test_gradients_have_their_inputs_dtypes_and_autocast_changes_nothing():
    x, gamma = npu(3, 8, dtype=BF16).requires_grad_(), npu(8, dtype=BF16).requires_grad_()
    with torch.autocast("npu", HALF):
        y, rstd = torch_npu.npu_rms_norm(x, gamma)
    y.mul_(2).sum().backward()
    assert [t.dtype for t in (y, rstd, x.grad, gamma.grad)] == [BF16, torch.float32, BF16, BF16]


def test_unpermuting_without_probs_does_not_save_its_input():
    rows = npu(6, 4).requires_grad_()
    permuted = rows * 1
    out = torch_npu.npu_moe_token_unpermute(permuted, POSITIONS.npu())
    permuted.zero_().untyped_storage().resize_(0)
    out.sum().backward()
    assert rows.grad.eq(1).all()


def grouped(**changes):
    arguments = {"x": [npu(3, 4)], "weight": [npu(2, 4, 5)], "split_item": 2, "group_type": 0}
    return torch_npu.npu_grouped_matmul(
        **arguments | {"group_list": LABELS[1:].npu() + 1} | changes
    )


def test_lists_of_tensors():
    xs, weights = [npu(2, 3), npu(0, 4)], [npu(5, 3).T, npu(4, 6)]
    results = torch_npu.npu_grouped_matmul(xs, weights, group_type=-1, output_dtype=torch.float32)
    assert isinstance(results, list)
    torch.testing.assert_close(results, [x @ w for x, w in zip(xs, weights, strict=True)])
    assert [y.shape for y in grouped(tuning_config=(1,))] == [(3, 5)]
    with pytest.raises(RuntimeError, match="same device"):
        grouped(weight=[npu(2, 4, 5).cpu()])


def test_two_operators_have_no_backward_pass():
    x = npu(3, 4).requires_grad_()
    for y in (torch_npu.npu_add_rms_norm(x, x, npu(4))[0], grouped(x=[x])[0]):
        with pytest.raises(RuntimeError, match="not implemented"):
            y.sum().backward()


def test_histc_counts_integers():
    counts = torch.histc(torch.tensor([0, 3, 3, 1]).npu(), bins=4, min=0, max=4)
    assert (counts.tolist(), counts.dtype, counts.is_npu) == ([1, 1, 0, 2], torch.int64, True)
    assert torch.histc(torch.arange(4.0).npu(), 2).tolist() == [2, 2]


def dropped(x, **options):
    return torch_npu.npu_fusion_attention(x, x, x, 2, "BSH", keep_prob=0.5, **options)


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_dropout_draws_from_the_devices_generator(seed):
    x = npu(1, 9, 8).requires_grad_()
    torch.manual_seed(seed)
    unused = torch.npu.get_rng_state()
    first, between, second = dropped(x), torch.npu.get_rng_state(), dropped(x)
    assert first[4] % 2**64 == seed and first[5] == 0 < second[5]
    assert not first[0].equal(second[0])
    torch.npu.set_rng_state(between)
    assert dropped(x)[0].equal(second[0])
    # A state from before any dropout is a plain generator's.
    torch.npu.set_rng_state(torch.Generator().set_state(unused).get_state())
    assert dropped(x)[0].equal(first[0])

    out, largest, total, _, *stream, _ = second
    bits = torch_npu._npu_dropout_gen_mask(x, [1, 2, 9, 9], 0.5, *stream)
    torch.testing.assert_close(dropped(x, dropout_mask=bits)[0], out)
    saved = {"softmax_max": largest, "softmax_sum": total, "attention_in": out, "keep_prob": 0.5}
    gradients = torch_npu.npu_fusion_attention_grad(
        x, x, x, out, 2, "BSH", **saved, seed=stream[0], offset=stream[1]
    )
    torch.testing.assert_close(torch.autograd.grad(out, x, out)[0], sum(gradients[:3]))


def test_checkpointing_repeats_the_dropout():
    def gradient(wrap):
        torch.manual_seed(3)
        x = npu(1, 9, 8).requires_grad_()
        y = wrap(lambda x: dropped(dropped(x)[0])[0], x)
        return torch.autograd.grad(y.square().sum(), x)[0], dropped(x)[5]

    expected = gradient(lambda f, x: f(x))
    torch.testing.assert_close(gradient(partial(checkpoint, use_reentrant=False)), expected)


def attend(width=4, value_width=4, heads=1, **options):
    query, value = npu(1, 2, heads, width), npu(1, 2, heads, value_width)
    return torch_npu.npu_fusion_attention(query, query, value, heads, "BSND", **options)


def entropy(target=LABELS, **options):
    return torch_npu.npu_cross_entropy_loss(npu(3, 5).requires_grad_(), target.npu(), **options)


REFUSED = {
    "self dtype": lambda: torch_npu.npu_gelu(npu(2).double()),
    "gamma dtype must be BFLOAT16 or FLOAT32": lambda: torch_npu.npu_rms_norm(
        npu(2, dtype=BF16), npu(2, dtype=HALF)
    ),
    "gamma dtype must be FLOAT16,": lambda: torch_npu.npu_add_rms_norm(
        *[npu(2, dtype=HALF)] * 2, npu(2)
    ),
    "must not be empty": lambda: torch_npu.npu_swiglu(npu(0, 2)),
    "even length": lambda: torch_npu.npu_swiglu(npu(3)),
    "dim must be 3 or 4": lambda: torch_npu.npu_rotary_mul(*[npu(2, 2)] * 3),
    "below 896": lambda: torch_npu.npu_rotary_mul(*[npu(1, 1, 896)] * 3),
    "^The rotary_mode": lambda: torch_npu.npu_rotary_mul(*[npu(1, 1, 2)] * 3, "other"),
    "at most 768": lambda: attend(769),
    "Dv must be at most D": lambda: attend(4, 5),
    "at most 256": lambda: attend(heads=257),
    "pse dtype": lambda: attend(pse=npu(1, 1, 2, 2, dtype=HALF)),
    "sink dtype": lambda: attend(sink=npu(1, dtype=HALF)),
    "above the diagonal": lambda: attend(atten_mask=~TRIANGLE, sparse_mode=3),
    "32 to 4096": lambda: torch_npu.npu_scaled_masked_softmax(npu(1, 1, 1, 31), HIDDEN[1:].npu()),
    "group_list dtype": lambda: grouped(group_list=torch.tensor([1, 3]).int().npu()),
    "cover all 3 rows": lambda: grouped(group_list=torch.tensor([1, 2]).npu()),
    "1024 groups": lambda: grouped(
        weight=[npu(1025, 4, 5)], group_list=torch.full((1025,), 3).npu()
    ),
    "128 tensors": lambda: grouped(weight=[npu(4, 5)] * 129),
    "bias dtype": lambda: grouped(bias=[npu(2, 5, dtype=BF16)]),
    "Requires manual passing group_type": lambda: grouped(group_type=None),
    "empty list": lambda: grouped(x=[], weight=[], group_list=None),
    "indices dtype": lambda: torch_npu.npu_moe_token_permute(npu(3, 2), LABELS.short().npu()),
    "at most 512": lambda: torch_npu.npu_moe_token_permute(
        npu(1, 2), torch.zeros(1, 513).int().npu()
    ),
    "target dtype": lambda: entropy(LABELS.int()),
    "but got -100": lambda: entropy(torch.tensor([0, -100, 1])),
    "label_smoothing must be 0": lambda: entropy(label_smoothing=0.1),
    "no weight": lambda: entropy(weight=npu(5)),
    "no ignore_index": lambda: entropy(ignore_index=0),
}
OUT_OF_SCOPE = {
    "group_list": lambda: grouped(group_list=[1, 3]),
    "x of int8": lambda: grouped(x=[npu(3, 4).char()]),
    "output_dtype": lambda: grouped(output_dtype=HALF),
    "x_dtype": lambda: grouped(x_dtype=torch.int8),
    "sparse_mode": lambda: attend(sparse_mode=6),
    "prefix": lambda: attend(prefix=(1,)),
    "return_zloss": lambda: entropy(return_zloss=True),
    "npu_fusion_attention_v3": lambda: torch_npu.npu_fusion_attention_v3(),
}


@pytest.mark.parametrize("message", REFUSED | OUT_OF_SCOPE)
def test_what_is_refused(message):
    with pytest.raises(RuntimeError, match=message) as caught:
        (REFUSED | OUT_OF_SCOPE)[message]()
    assert (caught.type is NotImplementedError) == (message in OUT_OF_SCOPE)


def test_without_a_gradient_the_loss_takes_every_option():
    options = {"weight": npu(5).abs(), "ignore_index": 0, "label_smoothing": 0.1}
    with torch.no_grad():
        loss = entropy(**options)[0]
    torch.testing.assert_close(loss[0], F.cross_entropy(npu(3, 5), LABELS.npu(), **options))
