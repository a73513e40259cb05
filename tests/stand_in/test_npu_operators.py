"""Ascend's operators on `npu` tensors. Run with `pytest -p npujax.torch tests/stand_in/...`."""

import re

import jax
import numpy as np
import pytest
import torch
import torch_npu

from npujax import compat, reference
from npujax._ascend.common.description import Operator, Schema
from npujax.torch._bridge.schemas import schemas
from tests.ascend.adam.stand_in_cases import ADAMS, BERT, bert, state
from tests.ascend.mhc.stand_in_cases import gates, pre_backward, streams
from tests.stand_in.table import OUT_OF_SCOPE, REFUSED
from tests.stand_in.tensors import BF16, HALF, npu

pytestmark = pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")


def f64(tensor):
    return tensor.detach().cpu().double()


def assert_close(got, exact):
    """To `torch.testing`'s tolerance for the dtype."""
    assert got.is_npu
    torch.testing.assert_close(got.detach().cpu(), torch.as_tensor(exact).to(got.dtype))


def torch_post(x, h_res, h_out, h_post):
    return (x if h_res is None else h_res.mT @ x) + h_post[..., None] * h_out[..., None, :]


NAMES = [name for name in compat.__all__ if name != "embedding_renorm_"]


@pytest.mark.parametrize("name", NAMES)
def test_every_operator_of_compat_is_defined(name):
    is_atbs = name.startswith(("_npu_", "npu_paged_")) and name != "_npu_dropout_gen_mask"
    assert getattr(torch_npu, name) is getattr(torch.ops.atb if is_atbs else torch.ops.npu, name)
    assert hasattr(torch.ops.npu, name) != is_atbs


def test_a_schema_has_its_functions_names_defaults_and_types():
    assert str(torch_npu.npu_mhc_sinkhorn.default._schema) == (
        "npu::npu_mhc_sinkhorn(Tensor x, *, float eps=9.9999999999999995e-07, int num_iters=20,"
        " int out_flag=0) -> (Tensor, Tensor?, Tensor?)"
    )
    assert str(torch_npu.npu_bert_apply_adam.out_list._schema).endswith(
        "float? step_size=None, int adam_mode=0, *, Tensor(a!)[] out)"
        " -> (Tensor(a!), Tensor(a!), Tensor(a!))"
    )


def test_an_annotation_without_a_type_in_schemas_is_named():
    def npu_odd(x: complex):
        pass

    with pytest.raises(TypeError, match=r"npu_odd's x has the annotation .*complex.* `types`"):
        schemas(Operator(npu_odd, Schema(["y"])))


@pytest.mark.parametrize("name", ADAMS)
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("keywords", [False, True])
def test_adam_writes_out(name, dtype, keywords):
    numbers, rest = ADAMS[name]
    out, grad = state(dtype), npu(4, 6, dtype=dtype, seed=3)
    expected = getattr(reference, name)(*(f64(t).numpy() for t in (*out, grad)), **numbers)
    versions = [t._version for t in out]
    given = dict(zip(("var", "m", "v"), out, strict=True)) if keywords else {"out": out}
    operator = getattr(torch.ops.npu, f"npu_{name}")
    results = (operator.out if dtype == HALF else operator)(grad=grad, **numbers, **rest, **given)
    for result, target, exact, version in zip(results, out, expected, versions, strict=True):
        assert result is target and target._version > version
        assert_close(target, exact)


def test_float64_is_not_narrowed():
    out = [torch.full((2,), x, dtype=torch.float64).npu() for x in (1 + 1e-12, 0, 0)]
    torch_npu.npu_apply_adam(0.9, 0.9, 0, 0.9, 0.9, 1e-8, out[0].clone(), False, False, out=out)
    assert out[0][0].item() == 1 + 1e-12 and not jax.config.jax_enable_x64


def test_out_may_be_strided_views_and_parameter_data():
    p, moments, grad = torch.nn.Parameter(npu(6, 4)), npu(4, 6, 3).abs(), npu(6, 4, seed=1).T
    out = p.data.T, moments[..., 0], moments[..., 2]
    expected = reference.bert_apply_adam(*(f64(t).numpy() for t in (*out, grad)), **BERT)
    between = moments[..., 1].clone()
    bert(grad, out=out)
    for got, exact in zip((p.T, moments[..., 0], moments[..., 2]), expected, strict=True):
        assert_close(got, exact)
    assert torch.equal(moments[..., 1], between)


def test_numbers_may_be_tensors_or_numpy_scalars():
    plain, spelled, grad = state(), state(), npu(4, 6, seed=3)
    bert(grad, out=plain)
    norm = torch.tensor(3.0).npu()
    torch_npu.npu_bert_apply_adam(
        np.float64(0.2), 0.8, 0.9, 0.05, grad, np.float32(0.5), norm, 0.1, out=list(spelled)
    )
    assert all(map(torch.equal, plain, spelled))


def test_autograd_notices_a_write():
    p, m, v = state()
    loss = (p.requires_grad_() ** 2).sum()
    expected = reference.bert_apply_adam(*(f64(t).numpy() for t in (p, m, v, npu(4, 6))), **BERT)
    assert bert(npu(4, 6), out=(p, m, v))[0] is p and p.is_leaf and p.requires_grad
    assert_close(p, expected[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def assert_differentiates_as(ours, formula, inputs):
    inputs = [t if t is None else t.requires_grad_() for t in inputs]
    twins = [t if t is None else f64(t).requires_grad_() for t in inputs]
    results, exact = ours(*inputs), formula(*twins)
    assert_close(results, exact.detach())
    grad = npu(*results.shape, dtype=results.dtype, seed=5)
    results.backward(grad)
    exact.backward(f64(grad))
    for tensor, twin in zip(inputs, twins, strict=True):
        if tensor is not None:
            assert_close(tensor.grad, twin.grad)
    return grad, [t if t is None else t.grad for t in twins]


@pytest.mark.parametrize(
    ("dtype", "other"), [(torch.float32,) * 2, (HALF,) * 2, (BF16,) * 2, (HALF, BF16)]
)
@pytest.mark.parametrize("bias_shape", [None, (3,), (1, 3)])
def test_linear(dtype, other, bias_shape):
    x, weight = npu(7, 5, dtype=dtype).T, npu(3, 7, dtype=other)
    inputs = x, weight, bias_shape and npu(*bias_shape, dtype=other)
    grad, exact = assert_differentiates_as(torch_npu.npu_linear, torch.nn.functional.linear, inputs)
    for got, expected in zip(
        torch_npu.npu_linear_backward(grad, x, weight), exact[:2], strict=True
    ):
        assert_close(got, expected)


@pytest.mark.parametrize("dtype", [HALF, BF16])
@pytest.mark.parametrize("lead", [(3,), (2, 3)])
@pytest.mark.parametrize("mixes", [False, True])
def test_mhc_post(dtype, lead, mixes):
    inputs = streams(dtype, lead) | ({} if mixes else {"h_res": None})
    grad, exact = assert_differentiates_as(torch_npu.npu_mhc_post, torch_post, inputs.values())
    results = torch_npu.npu_mhc_post_backward(grad, **inputs)
    for got, expected in zip(results, exact, strict=True):
        if expected is not None:
            assert_close(got, expected)
    assert results[0].data_ptr() != grad.data_ptr()


@pytest.mark.parametrize("out_flag", [0, 1])
def test_mhc_sinkhorn(out_flag):
    def formula(x):
        matrix = x.softmax(-1) + 0.01
        for axis in (-2, -1, -2):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + 0.01)
        return matrix

    def ours(x):
        y, *rest = torch_npu.npu_mhc_sinkhorn(x, eps=0.01, num_iters=2, out_flag=out_flag)
        assert not any(t.requires_grad for t in rest if out_flag)
        assert [t if t is None else len(t) for t in rest] == ([576, 96] if out_flag else [None] * 2)
        return y

    assert_differentiates_as(ours, formula, [npu(3, 6, 6)])


@pytest.mark.parametrize("dtype", [HALF, BF16])
@pytest.mark.parametrize("groups", [2, 3])
def test_mhc_pre(dtype, groups):
    inputs = [*gates(dtype=dtype, lead=(2, 3), groups=groups).values(), npu(4, 16)]
    x, phi, alpha, bias, gamma = (t.requires_grad_() for t in inputs)
    *results, inv_rms, h_mix, h_pre = torch_npu.npu_mhc_pre(*inputs[:4], gamma=gamma, out_flag=1)
    assert torch_npu.npu_mhc_pre(x, phi, alpha, bias)[3:] == (None, None, None)
    assert not any(t.requires_grad for t in (inv_rms, h_mix, h_pre))

    twins = [f64(t).requires_grad_() for t in inputs]
    normed = torch.nn.functional.rms_norm(twins[0], (4, 16), twins[4], 1e-6).flatten(-2)
    z = twins[2].repeat_interleave(torch.tensor([4, 4, 16][:groups])) * (normed @ twins[1].T)
    z = z + twins[3]
    h_in = ((z[..., :4, None].sigmoid() + 1e-6) * twins[0]).sum(-2)
    exact = [h_in, 2 * z[..., 4:8].sigmoid(), z[..., 8:].unflatten(-1, (-1, 4))][:groups]
    grads = [npu(*t.shape, dtype=t.dtype, seed=5) for t in results]
    exact += torch.autograd.grad(exact, twins, [f64(g) for g in grads[:groups]])
    by_autograd = torch.autograd.grad(results, inputs, grads)
    saved = inv_rms, h_mix, h_pre, results[1], gamma
    by_operator = torch_npu.npu_mhc_pre_backward(x, phi, alpha, *grads, *saved)
    for gradients in (by_autograd, by_operator):
        for got, expected in zip((*results[:groups], *gradients), exact, strict=True):
            assert_close(got, expected.detach())


def test_gradients_of_gradients():
    def penalty(linear, x, weight):
        (dx,) = torch.autograd.grad(linear(x, weight).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), weight)[0]

    inputs = npu(2, 3).requires_grad_(), npu(4, 3).requires_grad_()
    exact = penalty(torch.nn.functional.linear, *(f64(t).requires_grad_() for t in inputs))
    assert_close(penalty(torch_npu.npu_linear, *inputs), exact)


def test_a_result_is_an_ordinary_tensor():
    x, weight = npu(2, 3).to("npu:1"), npu(4, 3).to("npu:1")
    with torch.inference_mode():
        assert_close(torch_npu.npu_linear(x, weight), f64(x) @ f64(weight).T)
    y = torch_npu.npu_linear(x, weight).zero_().add_(1).resize_(100)
    assert y.device == x.device and y[:8].tolist() == [1] * 8
    assert torch_npu.npu_mhc_post(**streams(lead=(0,))).shape == (0, 4, 16)


def test_contiguous_tensors_cross_without_a_copy(monkeypatch):
    seen, real = [], compat.npu_mhc_post

    def spy(**arrays):
        seen.extend(jax.device_put(a).unsafe_buffer_pointer() for a in arrays.values())
        result = real(**arrays)
        seen.append(result.unsafe_buffer_pointer())
        return result

    monkeypatch.setattr(compat, "npu_mhc_post", spy)
    for dtype in (HALF, BF16):
        inputs = streams(dtype)
        result = torch_npu.npu_mhc_post(**inputs)
        assert seen[-5:] == [t.data_ptr() for t in (*inputs.values(), result)]


@pytest.mark.parametrize("dtype", [torch.float32, HALF, BF16])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_renorm(dtype, index_dtype):
    table, ids = npu(5, 9, dtype=dtype).T, torch.tensor([[0, 3], [-9, 8]], dtype=index_dtype)
    exact = reference.embedding_renorm(f64(table).numpy(), ids.numpy(), 0.5, 1)
    assert torch.embedding_renorm_(table, ids.npu(), 0.5, 1) is table
    assert_close(table, exact)


def test_an_embedding_with_max_norm_trains_as_on_the_cpu():
    ids, results = torch.tensor([[1, 3, 1]]), []
    for device in ("npu", "cpu"):
        torch.manual_seed(0)
        layer = torch.nn.Embedding(5, 8, max_norm=1).to(device)
        layer(ids.to(device)).exp().sum().backward()
        results.append((layer.weight, layer.weight.grad))
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected.detach())


def adam_call(name):
    numbers, rest = ADAMS[name]
    return lambda: getattr(torch_npu, f"npu_{name}")(grad=npu(4, 6), **numbers, **rest, out=state())


IDS = torch.tensor([0]).npu()
REACHING = [
    *((f"npu_{name}", adam_call(name)) for name in ADAMS),
    ("npu_linear", lambda: torch_npu.npu_linear(npu(2, 3), npu(4, 3))),
    ("npu_linear_backward", lambda: torch_npu.npu_linear_backward(*[npu(2, 2)] * 3)),
    ("npu_mhc_post", lambda: torch_npu.npu_mhc_post(**streams())),
    ("npu_mhc_post_backward", lambda: torch_npu.npu_mhc_post_backward(streams()["x"], **streams())),
    ("npu_mhc_sinkhorn", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 4, 4))),
    ("npu_mhc_pre", lambda: torch_npu.npu_mhc_pre(**gates())),
    ("npu_mhc_pre_backward", pre_backward()),
    ("embedding_renorm_", lambda: torch.embedding_renorm_(npu(2, 3), IDS, 1, 2)),
    ("embedding_renorm_", lambda: torch.nn.Embedding(2, 3, max_norm=1).npu()(IDS)),
]


@pytest.mark.parametrize(("name", "call"), REACHING)
def test_it_is_npujax_that_computes(name, call, monkeypatch):
    # Every operator is looked up in `compat` in the one way, so these stand for the rest.
    call()
    monkeypatch.setattr(compat, name, lambda **arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        call()


@pytest.mark.parametrize(("message", "call"), REFUSED)
def test_what_the_card_refuses(message, call):
    with pytest.raises(RuntimeError, match=re.escape(message)) as caught:
        call()
    assert caught.type is RuntimeError


@pytest.mark.parametrize(("message", "call"), OUT_OF_SCOPE)
def test_what_is_not_implemented(message, call):
    with pytest.raises(NotImplementedError, match=re.escape(message)):
        call()


def test_an_index_out_of_range_writes_nothing():
    table = npu(2, 3)
    with pytest.raises(IndexError, match=str(2**32)):
        torch.embedding_renorm_(table, torch.tensor([0, 2**32]).npu(), 1e-3, 2)
    assert torch.equal(table, npu(2, 3))


def test_a_missing_operator_is_named_beside_those_we_have():
    from torch_npu import empty_with_swapped_memory, npu_group_norm_silu

    with pytest.raises(NotImplementedError, match=r"no npu_group_norm_silu\b.*npu_linear"):
        npu_group_norm_silu(npu(2))
    with pytest.raises(AttributeError, match=r"no npu_group_norm_silu\b.*npu_linear"):
        torch.ops.npu.npu_group_norm_silu(npu(2))
    with pytest.raises(NotImplementedError, match=r"no empty_with_swapped_memory\b.*npu_linear"):
        empty_with_swapped_memory([2])


@pytest.mark.parametrize("namespace", [torch_npu, torch.ops.npu])
def test_a_typo_reads_as_a_typo(namespace):
    assert not hasattr(namespace, "npu_rms_nrom")
    with pytest.raises(AttributeError, match=r"no such operator\. Did you mean npu_rms_norm\?"):
        namespace.npu_rms_nrom(npu(2))
    with pytest.raises(
        (AttributeError, NotImplementedError), match="though Ascend's torch_npu has"
    ):
        namespace.npu_nms_v4(npu(2))
