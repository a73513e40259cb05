"""A new length compiles nothing, and gives the results of a call that is not padded."""

import gc
from dataclasses import replace
from functools import partial

import jax
import pytest
import torch
import torch_npu

from npujax._ascend.common.description import Execution
from npujax._ascend.common.padding import by_token
from npujax.torch._bridge import buckets, compiled
from npujax.torch._bridge.call import OPERATORS
from tests.ascend.attention.stand_in_cases import attention
from tests.stand_in.table import PADDED
from tests.stand_in.tensors import ids, rand

pytestmark = pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")


def weighted_sum(x):
    return x.flatten() @ torch.arange(x.numel(), device="npu").cos()


def run(case, length, order=1):
    """The results and their gradients."""
    torch.manual_seed(length)
    name, args, options = PADDED[case](length)
    results = getattr(torch_npu, name)(*args, **options)
    if results is None:  # It has written some of its arguments.
        results = [
            a.clone(memory_format=torch.contiguous_format) for a in args if torch.is_tensor(a)
        ]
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
        scale = (
            b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() and b.is_floating_point() else 0
        )
        unit = 1e-3 if b.dtype == torch.half else 2e-6
        torch.testing.assert_close(a, b, rtol=0, atol=unit * scale)


def test_every_operator_that_may_be_padded_has_a_row():
    names = {call(9)[0] for call in PADDED.values()}
    assert names == {name for name, operator in OPERATORS.items() if operator.execution.padding}


@pytest.mark.parametrize("case", PADDED)
def test_padding_changes_no_result_and_a_new_length_compiles_nothing(case, monkeypatch):
    monkeypatch.setattr(buckets, "policy", buckets.Policy(exact_sizes=0))
    jax.clear_caches()
    run(case, 13)
    before = compiled._compiled
    padded = run(case, 14)
    assert compiled._compiled == before
    monkeypatch.setattr(buckets, "policy", buckets.Policy(exact_sizes=99))
    assert_equal_but_for_the_order_of_sums(padded, run(case, 14))
    assert compiled._compiled > before


@pytest.mark.parametrize("case", ["rms_norm", "latent decoding of more sequences"])
def test_a_servers_short_steps_are_padded_to_the_next_power_of_two_alone(case, monkeypatch):
    monkeypatch.setattr(buckets, "policy", buckets.Policy(exact_sizes=99))
    plain = {length: run(case, length) for length in (1, 3, 4)}
    jax.clear_caches()
    buckets.pad_for_a_server()
    compiles = []
    for length, expected in plain.items():
        before = compiled._compiled
        assert_equal_but_for_the_order_of_sums(run(case, length), expected)
        compiles.append(compiled._compiled > before)
    assert compiles == [True, True, False]


# These have a first derivative, and each fills its padding with something other than zeros.
@pytest.mark.parametrize("case", ["rms_norm", "unpermute", "dropout", "softmax", "causal softmax"])
def test_second_derivatives(case, monkeypatch):
    plain = run(case, 9, order=2)
    monkeypatch.setattr(buckets, "policy", buckets.Policy(exact_sizes=0))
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

    def spy(self, index, tensor):
        padded.add(len(tensor))
        return pad(self, index, tensor)

    monkeypatch.setattr(buckets.Buckets, "pad", spy)
    for rows in (3, 4, 5, 3, 4):
        torch_npu.npu_swiglu(rand(rows, 22))
    assert padded == {5}
    for rows in (3, 4, 5):
        with pytest.raises(RuntimeError, match=rf"got \({rows}, 23\)"):
            torch_npu.npu_swiglu(rand(rows, 23))
        with pytest.raises(RuntimeError, match=rf"grad must have shape \({rows}, 2\)"):
            torch_npu.npu_linear_backward(rand(128, 2), rand(rows, 8), rand(2, 8))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_programs_are_bounded_and_the_users_own_are_kept(is_frozen, monkeypatch):
    jax.clear_caches()
    traces = []
    own = jax.jit(lambda x: traces.append(x) or x + 1)
    own(1.0)
    monkeypatch.setattr(compiled, "MOST_PROGRAMS", 4)
    if is_frozen:  # As a server does once it has started.
        gc.freeze()
    try:
        for width in range(1, 12):  # Neither is padded, and the second runs JAX's own functions.
            torch_npu.npu_rms_norm(rand(width), rand(width))
            torch_npu.npu_confusion_transpose(rand(2, width), [1, 0], [2 * width], True)
    finally:
        gc.unfreeze()
    assert len(jax.devices("cpu")[0].client.live_executables()) <= 1 + 4 + 2
    assert own(2.0) == 3 and len(traces) == 1


def test_a_broken_rule_for_padding_is_an_error_and_not_a_slow_success(monkeypatch):
    def padding(self):
        return by_token(self.shape, arguments=["self"], results=["dx"])  # It forgets the gradient.

    name = "npu_gelu_backward"
    monkeypatch.setitem(OPERATORS, name, replace(OPERATORS[name], execution=Execution(padding)))
    monkeypatch.setattr(buckets, "policy", buckets.Policy(exact_sizes=0))
    with pytest.raises(AssertionError, match="npu_gelu_backward failed only when it was padded"):
        torch_npu.npu_gelu_backward(rand(37), rand(37))
    with pytest.raises(RuntimeError, match=r"\(36,\)"):
        torch_npu.npu_gelu_backward(rand(36), rand(37))
