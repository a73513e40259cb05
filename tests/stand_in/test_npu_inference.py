"""The operators of inference on `npu` tensors: each family's `worked.py`, views and warnings."""

import dataclasses
import warnings
from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch_npu
from torch.testing import assert_close

import npujax.torch
from npujax._ascend.common.description import CardRules
from npujax._ascend.common.out import written_names
from npujax.torch import CardWarning
from npujax.torch._bridge.call import OPERATORS
from npujax.torch._bridge.in_jax import array_of
from tests.ops.table import WORKED
from tests.stand_in.tensors import BF16, HALF, ids, npu

pytestmark = pytest.mark.filterwarnings("ignore::npujax.torch.CardWarning")
ONE_OF_EACH = {row.name: row for row in WORKED}


def for_pytorch(row):
    def converted(name, value):
        if value is np.float16:
            return HALF
        if not isinstance(value, np.ndarray):
            return value
        tensor = torch.tensor(value.view(f"uint{8 * value.itemsize}"))
        tensor = tensor.view(getattr(torch, value.dtype.name))
        return tensor if name in OPERATORS[row.name].card.on_cpu else tensor.npu()

    return {
        name: jax.tree.map(lambda leaf, name=name: converted(name, leaf), value)
        for name, value in row.given.items()
    }


def check(row, wrap, monkeypatch):
    operator, arguments = OPERATORS[row.name], for_pytorch(row)
    if not row.fits_a_card:
        monkeypatch.setitem(OPERATORS, row.name, dataclasses.replace(operator, card=CardRules()))
    written = [arguments[name] for name in written_names(operator.function)]
    versions = [tensor._version for tensor in written]
    f = getattr(torch_npu, row.name)
    results = wrap(lambda arguments: f(**arguments))(arguments)
    results = jax.tree.leaves(results)
    if not operator.schema.returns_written:
        assert len(results) == len(operator.schema.results)
        results = [*written, *results]
    for tensor, version, result in zip(written, versions, results, strict=False):
        assert result is tensor and tensor._version > version
    given = {leaf.data_ptr() for leaf in jax.tree.leaves(arguments) if torch.is_tensor(leaf)}
    for result in results[len(written) :]:
        assert result.is_npu and result.is_contiguous() and result.data_ptr() not in given
    row.assert_results([array_of(result.cpu()) for result in results])


@pytest.mark.parametrize("row", WORKED, ids=lambda row: row.name)
def test_a_worked_value(row, monkeypatch):
    check(row, lambda f: f, monkeypatch)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_under_torch_compile(name, monkeypatch):
    torch.compiler.reset()
    check(ONE_OF_EACH[name], lambda f: torch.compile(f, fullgraph=True), monkeypatch)


def test_a_cache_is_written_through_views_and_the_rest_is_left():
    cache, rows = npu(3, 2, 4, 2, 8, dtype=BF16), npu(2, 2, 16, dtype=BF16)
    expected, slots = cache.cpu(), torch.tensor([6, -1]).npu()
    key, value = rows.chunk(2, -1)
    expected[1, :, 2] = torch.stack([key[0], value[0]]).cpu()
    torch_npu._npu_reshape_and_cache(key, value, cache[:, 0], cache[:, 1], slots)
    assert torch.equal(cache.cpu(), expected)
    expected[0, 1, 2] = key[0].cpu()
    torch_npu.npu_scatter_nd_update_(cache.view(-1, 16), slots[:, None], key.flatten(1))
    assert torch.equal(cache.cpu(), expected)


def test_format_29_tiles_a_cache_and_cannot_be_gathered_from():
    key, slots = npu(1, 2, 16, dtype=HALF), torch.tensor([5]).npu()
    caches = [torch_npu.npu_format_cast(key.new_zeros(2, 2, 3, 16), 29) for _ in range(2)]
    torch_npu._npu_reshape_and_cache(key, -key, *caches, slots)
    assert torch.equal(caches[1][1, :, 2], -key[0]) and caches[1].count_nonzero() == 32
    with pytest.raises(NotImplementedError, match="format 29"):
        torch_npu.npu_gather_pa_kv_cache(*caches, ids(1, 1, 1), ids(1, 1), key, key.clone())


@pytest.mark.parametrize(("lengths", "cumsum"), [([3, 1], False), ([0, 3, 4], True)])
def test_loading_from_a_cache_makes_its_results_if_it_is_given_none(lengths, cumsum):
    cache, table = npu(3, 2, 1, 4, dtype=HALF), torch.tensor([[2, 0], [1, 1]]).int().npu()
    arguments = cache, -cache, table, torch.tensor(lengths).int().npu()
    key, value = torch_npu.atb.npu_paged_cache_load(*arguments, cumsum=cumsum)
    expected = cache.flatten(0, 1)[[4, 5, 0, 2]]
    assert torch.equal(key, expected) and torch.equal(value, -expected)
    written = torch_npu.atb.npu_paged_cache_load.out(
        *arguments, cumsum=cumsum, key=value, value=key
    )
    assert written[0] is value and torch.equal(value, expected)


@pytest.mark.parametrize("wants_lse", [False, True])
def test_the_out_overload(wants_lse):
    x, attend = npu(2, 3, 4, dtype=HALF), torch_npu.npu_fused_infer_attention_score
    expected = attend(x, x, x, softmax_lse_flag=True)
    out = [x.new_zeros(2, 3, 8)[..., ::2], torch.zeros(2, 1, 3, 1).npu()]
    results = attend.out(x, x, x, softmax_lse_flag=wants_lse, workspace=x, out=out)
    assert results[0] is out[0] and torch.equal(out[0], expected[0])
    assert torch.equal(out[1], expected[1] * wants_lse)
    with pytest.raises(RuntimeError, match=r"out shape must be \[2, 3, 4\]"):
        attend.out(x, x, x, out=[x[:1].clone(), out[1]])


def test_pytorchs_dtypes_and_a_scale_that_is_viewed_as_e8m0():
    x = npu(4, 64, dtype=BF16)
    assert torch_npu.npu_quantize(x, npu(64), None, torch.qint8).dtype == torch.int8
    q, scale = torch_npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
    scale, kind = scale.view(torch.float8_e8m0fnu), torch_npu.float8_e8m0fnu
    options = {"scale_dtype": kind, "pertoken_scale_dtype": kind, "output_dtype": torch.float32}
    got = torch_npu.npu_quant_matmul(q, q.T, scale.transpose(0, 1), pertoken_scale=scale, **options)
    restored = q.cpu().float() * scale.cpu().float().flatten(1).repeat_interleave(32, 1)
    assert_close(got.cpu(), restored @ restored.T)


def turn(width, layout):
    arrays = [npu(1, 1, 1, width, seed=seed) for seed in range(4)]
    return torch_npu.npu_apply_rotary_pos_emb(*arrays, layout)


@pytest.mark.parametrize(
    ("call", "feature"),
    [
        (lambda: torch_npu.npu_dynamic_quant(npu(2, 2, dtype=HALF), dst_type=23), "float8"),
        (lambda: turn(64, "BNSD"), "layout='BNSD'"),
        (lambda: turn(32, "BSND"), "a D other than 64 or 128"),
    ],
)
@pytest.mark.usefixtures("restored_settings")
def test_what_needs_a_950_warns_on_the_other_chips(call, feature):
    with pytest.warns(CardWarning, match=f"{feature} needs an Ascend 950"):
        call()
    npujax.torch.install(chip="950")
    with warnings.catch_warnings(action="error"):
        call()


def test_atbs_lengths_belong_on_the_cpu():
    arguments = for_pytorch(ONE_OF_EACH["_npu_flash_attention_unpad"])
    with pytest.warns(CardWarning, match="takes seq_len on the CPU"):
        torch_npu._npu_flash_attention_unpad(**arguments | {"seq_len": arguments["seq_len"].npu()})


def test_a_gradient_that_a_card_lacks():
    with pytest.raises(RuntimeError, match="derivative of npu_clipped_swiglu is not implemented"):
        torch_npu.npu_clipped_swiglu(npu(2).requires_grad_()).sum().backward()
    with pytest.warns(CardWarning, match="out_flag=True"):
        torch_npu.npu_moe_gating_top_k(npu(1, 2).requires_grad_(), 1)[0].sum().backward()


def test_no_gradient_goes_silently_through_what_is_written():
    x, table = npu(1, 1, 2, 64).requires_grad_(), npu(1, 1, 1, 64)
    query, key = 2 * x, (3 * x)[:, :, 1:]
    cache = torch.zeros(2, 64).npu()
    torch_npu.npu_apply_rotary_pos_emb(query, key, table, table)
    torch_npu.npu_scatter_nd_update_(cache, ids(1, 1, 1), x[0, 0, :1])
    for written in (query, key, cache):
        with pytest.raises(RuntimeError, match=r"derivative of npu_\w+ is not implemented"):
            written.sum().backward()


def test_latent_attentions_cache_in_a_cards_sizes():
    kv, gamma, cos, sin = (
        npu(*s, dtype=HALF) for s in [(1, 1, 2, 576), [512], *[(1, 1, 2, 64)] * 2]
    )
    caches = kv.new_zeros(1, 16, 1, 64), kv.new_zeros(1, 16, 1, 512)
    arguments = kv, gamma, cos, sin, torch.tensor([3, -1]).npu(), *caches
    torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, cache_mode="PA_BNSD")
    normed = torch.rms_norm(kv[..., :512].cpu().float(), [512], gamma.cpu().float(), 1e-5)
    assert_close(caches[1][0, 3].cpu(), normed[0, :, 0].half())
    assert_close(caches[0][0, 3], torch_npu.npu_interleave_rope(kv[..., 512:], cos, sin)[0, :, 0])


def assert_gradients(got, exact, inputs, twins):
    grad = npu(*got.shape, dtype=HALF, seed=7)
    ours = got, *torch.autograd.grad(got, inputs, grad)
    theirs = exact, *torch.autograd.grad(exact, twins, grad.cpu().double())
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a.cpu().double(), b, rtol=0, atol=2e-3 * b.abs().max().item())


def trained(*shapes):
    inputs = [npu(*shape, dtype=HALF, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    return inputs, [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]


def test_the_indexers_gradients_are_pytorchs():
    inputs, twins = trained((1, 3, 8, 128), (1, 6, 1, 128), (1, 3, 8))
    options = {"sparse_count": 4, "sparse_mode": 0, "return_value": True}
    _, values = torch_npu.npu_lightning_indexer(*inputs, **options)
    query, key, weights = twins
    scores = (weights[..., None] * (query @ key[0, :, 0].T).relu()).sum(2, keepdim=True)
    assert_gradients(values, scores.topk(4).values, inputs, twins)


def test_sparse_attentions_gradients_are_pytorchs_and_do_not_go_through_pages():
    inputs, twins = trained((1, 2, 3, 512), *[(1, 4, 1, 512)] * 2, (1, 2, 3, 64), (1, 4, 1, 64))
    indices = torch.tensor([[[[2, 0]], [[1, 3]]]])

    def attend(**options):
        ropes = {"query_rope": inputs[3], "key_rope": inputs[4], "attention_mode": 2}
        arguments = *inputs[:3], indices.int().npu(), 0.04
        return torch_npu.npu_sparse_flash_attention(*arguments, **ropes, **options)[0]

    query, key, value, query_rope, key_rope = twins
    keys, values = (a[0, :, 0][indices[:, :, 0]] for a in (torch.cat([key, key_rope], -1), value))
    exact = (0.04 * torch.cat([query, query_rope], -1) @ keys.mT).softmax(-1) @ values
    assert_gradients(attend(), exact, inputs, twins)
    where = {"block_table": ids(1, 1, 1).int(), "actual_seq_lengths_kv": 4 + ids(1, 1).int()}
    with pytest.raises(NotImplementedError, match="gradient through a block_table"):
        attend(layout_kv="PA_BSND", **where).sum().backward()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_lengths_may_be_tensors(device):
    x, ends = npu(5, 1, 4).half(), torch.tensor([2, 5], device=device)
    for f, options, names in [
        (torch_npu.npu_fusion_attention, {"head_num": 1}, ["actual_seq_qlen", "actual_seq_kvlen"]),
        (
            torch_npu.npu_fused_infer_attention_score,
            {},
            ["actual_seq_lengths", "actual_seq_lengths_kv"],
        ),
    ]:
        got, expected = (
            f(x, x, x, input_layout="TND", **options, **dict.fromkeys(names, lengths))[0]
            for lengths in (ends, [2, 5])
        )
        assert torch.equal(got, expected)


def test_an_x_dtype_may_be_xs_own():
    x, experts = npu(2, 4).half(), torch.tensor([[1], [0]], dtype=torch.int32).npu()
    route = partial(torch_npu.npu_moe_init_routing_v2, x, experts, expert_num=2)
    assert torch.equal(route(x_dtype=torch.float16)[0], x.flip(0))
    with pytest.raises(NotImplementedError, match="x_dtype that is not x's own"):
        route(x_dtype=torch.bfloat16)
