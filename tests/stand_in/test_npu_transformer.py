"""The transformer's operators on `npu` tensors: autograd, lists of tensors and dropout."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.utils.checkpoint import checkpoint

from npujax._ascend.attention import fusion
from tests.ascend.loss.stand_in_cases import LABELS, entropy
from tests.ascend.matmul.stand_in_cases import grouped
from tests.ascend.moe.stand_in_cases import POSITIONS
from tests.stand_in.table import LIKE_PYTORCH
from tests.stand_in.tensors import BF16, HALF, npu


@pytest.mark.parametrize("name", LIKE_PYTORCH)
def test_results_and_two_orders_of_gradients_follow_pytorch(name):
    ours, theirs, shapes = LIKE_PYTORCH[name]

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
    monkeypatch.delattr(fusion, "_forward")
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


def test_without_a_gradient_the_loss_takes_every_option():
    options = {"weight": npu(5).abs(), "ignore_index": 0, "label_smoothing": 0.1}
    with torch.no_grad():
        loss = entropy(**options)[0]
    torch.testing.assert_close(loss[0], F.cross_entropy(npu(3, 5), LABELS.npu(), **options))


def test_rows_that_the_groups_leave_over_are_zero():
    (whole,), (short,) = grouped(), grouped(group_list=torch.tensor([1, 2]).npu())
    assert torch.equal(short[:2], whole[:2]) and short[2].eq(0).all() and whole[2].ne(0).all()


def test_an_empty_list_means_none():
    assert torch.equal(grouped(bias=[], scale=[])[0], grouped()[0])
    x = npu(2, 3, 8)
    attend = partial(torch_npu.npu_fusion_attention, x, x, x, 2, "BSH")
    empty = {"prefix": [], "actual_seq_qlen": [], "actual_seq_kvlen": ()}
    assert torch.equal(attend(**empty)[0], attend()[0])
