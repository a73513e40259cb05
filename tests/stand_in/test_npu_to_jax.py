"""`to_jax` and `torchair`'s back end, for modules that call Ascend's operators."""

import copy

import jax
import numpy as np
import pytest
import torch
import torch_npu
import torchair
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import npujax
from npujax.torch import load_from_jax, to_jax
from npujax.torch._bridge.call import OPERATORS
from tests.stand_in.table import PADDED
from tests.stand_in.tensors import BF16, HALF, half, ids, npu
from tests.stand_in.test_npu_compile import Block
from tests.to_jax.helpers import (
    Module,
    array,
    arrays,
    assert_close,
    assert_trains_alike,
    converted,
    of_function,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::npujax.torch.CardWarning", "ignore::DeprecationWarning"
)
TRIANGLE = torch.ones(2048, 2048, dtype=bool).triu(1).npu()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def moments():
    return {"out": (npu(5), npu(5, seed=1), npu(5, seed=2).abs())}


def caches():
    return half(3, 16, 1, 4), half(3, 16, 1, 4, seed=1)


def rows():
    return half(2, 1, 4), half(2, 1, 4, seed=1)


def packed():
    return half(3, 1, 4), half(3, 1, 4, seed=1), half(3, 1, 4, seed=2)


def delta_rule_on_a_pool():
    where = {"actual_seq_lengths": ints(2, 1), "ssm_state_indices": ints(3, 0, 1), "scale": 0.5}
    return *(tensor.to(BF16) for tensor in packed()), npu(4, 1, 4, 4, dtype=BF16), where


# The arguments of the operators that `PADDED` lacks. A dictionary at the end holds the keywords.
UNPADDED = {
    "npu_apply_adam": lambda: (0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, npu(5), False, False, moments()),
    "npu_apply_adam_w": lambda: (*[0.9] * 6, 1e-8, npu(5), None, False, False, moments()),
    "npu_bert_apply_adam": lambda: (0.1, 0.9, 0.99, 1e-6, npu(5), 1.0, 2.0, 0.01, moments()),
    "_npu_dropout_gen_mask": lambda: (npu(1), [3, 40], 0.5, 1, 0),
    "_npu_flash_attention": lambda: (
        *packed(),
        half(3, 3),
        ints(2, 1).cpu(),
        0.5,
        1,
        1,
        half(3, 1, 4),
    ),
    "_npu_flash_attention_unpad": lambda: (*packed(), ints(2, 1).cpu(), 0.5, 1, 1, half(3, 1, 4)),
    "npu_attention_update": lambda: ([npu(2), npu(2, seed=1)], [npu(2, 8), npu(2, 8, seed=1)], 1),
    "_npu_reshape_and_cache": lambda: (*rows(), *caches(), ints(17, 3)),
    "npu_scatter_pa_kv_cache": lambda: (*rows(), *caches(), ints(17, 3), {"cache_mode": "Norm"}),
    "npu_scatter_nd_update_": lambda: (npu(4, 3), ints([2], [0]), npu(2, 3)),
    "npu_scatter_nd_update": lambda: (npu(4, 3), ints([2], [0]), npu(2, 3)),
    "npu_recurrent_gated_delta_rule": delta_rule_on_a_pool,
    "npu_recurrent_gated_delta_rule_functional": delta_rule_on_a_pool,
    "npu_fused_causal_conv1d": lambda: (
        *(half(5, 4), half(3, 4, seed=1), half(3, 2, 4, seed=2)),
        {"query_start_loc": ints(0, 1, 5), "cache_indices": ints(2, 0)},
    ),
    "npu_trans_quant_param": lambda: (npu(4),),
    "npu_moe_gating_top_k_softmax": lambda: (npu(3, 8), None, 2),
    "npu_convert_weight_to_int4pack": lambda: (ids(8, 2, 8).int(),),
    "npu_quantize": lambda: (npu(3, 4), npu(4).abs() / 9, None, torch.int8, -1),
    "npu_dynamic_block_quant": lambda: (half(2, 128),),
    "npu_dynamic_mx_quant": lambda: (half(2, 64), {"dst_type": 24}),
    "npu_dynamic_mx_quant_with_dual_axis": lambda: (half(3, 70), {"dst_type": 24}),
    "npu_grouped_dynamic_mx_quant": lambda: (half(130, 2), ints(40, 130)),
    "npu_confusion_transpose": lambda: (npu(6).requires_grad_(), [1, 0], [2, 3], False),
    "npu_transpose_batchmatmul": lambda: (half(2, 1, 16), half(2, 16, 16)),
    "npu_sign_bits_pack": lambda: (npu(16), 2),
    "npu_sign_bits_unpack": lambda: (ints(21, 3).byte(), 2, torch.float32),
    "embedding_renorm_": lambda: (npu(4, 3), ids(4, 2), 0.5, 2.0),
    "npu_apply_rotary_pos_emb": lambda: (*(half(2, 1, 128, seed=n) for n in range(4)), "TND"),
    "npu_lightning_indexer": lambda: (
        *(half(1, 2, 64, 128), half(1, 5, 1, 128), half(1, 2, 64)),
        {"sparse_count": 3},
    ),
    "npu_sparse_flash_attention": lambda: (
        *(half(1, 1, 1, 512), *[half(1, 3, 1, 512)] * 2, ints([[[2, 0, -1]]]), 0.1),
        {"query_rope": half(1, 1, 1, 64), "key_rope": half(1, 3, 1, 64), "attention_mode": 2},
    ),
}


def call_of(case):
    torch.manual_seed(0)
    if case in PADDED:
        return PADDED[case](9)
    *args, last = UNPADDED[case]()
    return (case, args, last) if isinstance(last, dict) else (case, [*args, last], {})


class OneCall(nn.Module):
    """Its tensors are parameters if they need a gradient, and otherwise buffers."""

    def __init__(self, name, args, options):
        super().__init__()
        self.name = name
        self.leaves, self.tree = pytree.tree_flatten((args, options))
        for i, leaf in enumerate(self.leaves):
            if torch.is_tensor(leaf):
                self.leaves[i] = tensor = leaf.detach().clone()
                if leaf.requires_grad:
                    self.leaves[i] = nn.Parameter(tensor)
                    self.register_parameter(f"tensor{i}", self.leaves[i])
                else:
                    self.register_buffer(f"tensor{i}", tensor)

    def forward(self):
        args, options = self.tree.unflatten(self.leaves)
        library = torch if self.name == "embedding_renorm_" else torch_npu
        results = pytree.tree_leaves(getattr(library, self.name)(*args, **options))
        moving = [r for r in results if getattr(r, "requires_grad", False)]
        loss = sum(r.float().sin().sum() for r in moving) if moving else torch.zeros(())
        return loss, [result for result in results if result is not None]


def test_every_operator_has_a_call():
    assert {call_of(case)[0] for case in PADDED | UNPADDED} == set(OPERATORS)


@pytest.mark.parametrize("case", PADDED | UNPADDED)
def test_an_operator_gives_the_stand_ins_results_writes_and_gradients(case):
    name, args, options = call_of(case)
    if options.get("keep_prob", 1) < 1 and "dropout_mask" not in options:
        options = {"seed": 3} | options  # A drawn one would come from the key.
    module = OneCall(name, args, options)
    # Two of them take or give scales that are packed into 64 bits.
    has_wide_scales = module.name in ("npu_trans_quant_param", "npu_quant_matmul")
    with jax.enable_x64(has_wide_scales):
        apply, params, buffers = to_jax(module)

        def loss(params, buffers):
            (total, results), buffers = apply(params, buffers)
            return total, (results, buffers)

        gradients, (results, buffers) = jax.jit(jax.grad(loss, has_aux=True))(params, buffers)
        total, expected = module()
        if params:
            total.backward()
        named = module.named_parameters()
        theirs = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}
        is_narrow = any(x.dtype in (HALF, BF16) for x in module.state_dict().values())
        tolerance = 2e-3 if is_narrow else 1e-5
        assert_close((results, buffers), (expected, dict(module.named_buffers())), tolerance)
        assert_close(gradients, theirs, tolerance)


@pytest.mark.parametrize("device", ["npu", "npu:1"])
def test_a_block_trains_as_on_the_stand_in_and_reaches_the_kernels(device):
    torch.manual_seed(0)
    block, x = Block().to(device), torch.randn(3, 5, 8, device=device)
    with torch.npu.device(device), pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.stand_in.test_npu_compile.TRIANGLE", TRIANGLE.to(device))
        assert_trains_alike(block, x)
        apply, params, buffers = to_jax(block)
        decisions = npujax.explain(apply, params, buffers, array(x))
    reached = {decision.operator for decision in decisions}
    assert {
        "rms_norm",
        "rotary_mul",
        "attention",
        "linear",
        "activation",
        "cross_entropy",
    } <= reached
    load_from_jax(block, jax.tree.map(np.zeros_like, params), buffers)
    assert block.up.device == x.device and not block.up.any()


def test_a_module_on_the_cpu_may_call_them_too():
    norm = Module(
        lambda self, x: torch_npu.npu_rms_norm(x, self.w)[0], w=nn.Parameter(torch.rand(4))
    )
    x = torch.randn(3, 4)
    assert_close(converted(norm, x), torch.rms_norm(x, [4], norm.w, 1e-6))
    assert_close(converted(torch_npu.npu_silu, x), nn.functional.silu(x))


def test_adam_takes_numbers_that_are_traced():
    def forward(self, grad):
        self.step += 1
        powers = 0.9 ** self.step.item(), 0.99**self.step
        out = self.var, self.m, self.v
        torch_npu.npu_apply_adam(*powers, 0.1, 0.9, 0.99, 1e-8, grad, False, False, out=out)

    state = dict(zip(("var", "m", "v"), moments()["out"], strict=True))
    module = Module(forward, step=torch.zeros(()).npu(), **state)
    apply, params, buffers = to_jax(module)
    jitted = jax.jit(apply)
    for seed in range(3):
        _, buffers = jitted(params, buffers, array(npu(5, seed=seed)))
        module(npu(5, seed=seed))
    assert_close(buffers, dict(module.named_buffers()))


def test_a_write_to_a_view_of_a_cache_comes_back_and_a_format_is_kept():
    def forward(self, places, rows):
        torch_npu.npu_scatter_nd_update_(self.cache.view(-1, 4), places[:, None], rows[:, 0])
        torch_npu._npu_reshape_and_cache(rows, rows, self.both[0], self.both[1], places.int())
        torch_npu._npu_reshape_and_cache(
            *[rows.repeat(1, 1, 8)] * 2, self.keys, self.values, places.int()
        )

    keys, values = (torch_npu.npu_format_cast(half(3, 2, 16, 16), 29) for _ in range(2))
    module = Module(
        forward, cache=half(3, 16, 4), both=half(2, 3, 16, 1, 4), keys=keys, values=values
    )
    apply, params, buffers = to_jax(module)
    inputs = ints(17, 3).long(), half(2, 1, 4)
    _, buffers = jax.jit(apply)(params, buffers, *arrays(inputs))
    module(*inputs)
    assert_close(buffers, dict(module.named_buffers()), tolerance=0)


@pytest.mark.parametrize("as_lengths", [torch.Tensor.tolist, lambda ends: ends])
def test_new_packed_lengths_compile_nothing(as_lengths):
    def attend(x, ends):
        lengths = {"actual_seq_qlen": as_lengths(ends), "actual_seq_kvlen": as_lengths(ends)}
        options = {"atten_mask": TRIANGLE, "sparse_mode": 3, **lengths}
        return torch_npu.npu_fusion_attention(x, x, x, 2, "TND", **options)[0].square().sum()

    apply, *state = to_jax(of_function(attend))
    step, x = jax.jit(jax.value_and_grad(lambda *inputs: apply(*state, *inputs)[0])), npu(7, 2, 4)
    for ends in ints([2, 7], [5, 7]):
        loss = attend(x.requires_grad_(), ends)
        assert_close(step(*arrays((x, ends))), (loss, torch.autograd.grad(loss, x)))
    assert step._cache_size() == 1


class ByItsOwnBackward(torch.autograd.Function):
    """As ring attention does, it hands the seed that was drawn to the backward operator."""

    @staticmethod
    def forward(ctx, values):
        zeros = torch.zeros_like(values)
        out, largest, total, _, *ctx.drawn = torch_npu.npu_fusion_attention(
            zeros, zeros, values, 1, "BSH", keep_prob=0.5
        )
        ctx.save_for_backward(values, out, largest, total)
        return out

    @staticmethod
    def backward(ctx, grad):
        values, out, largest, total = ctx.saved_tensors
        saved = {"attention_in": out, "softmax_max": largest, "softmax_sum": total}
        drawn = dict(zip(("seed", "offset", "numels"), ctx.drawn, strict=True))
        inputs = torch.zeros_like(values), torch.zeros_like(values), values, grad
        return torch_npu.npu_fusion_attention_grad(
            *inputs, 1, "BSH", keep_prob=0.5, **saved, **drawn
        )[2]


def dropped(x):
    attended = torch_npu.npu_fusion_attention(0 * x, 0 * x, x, 1, "BSH", keep_prob=0.5)[0]
    return nn.functional.dropout(attended)


@pytest.mark.parametrize(
    "f", [dropped, lambda x: checkpoint(dropped, x, use_reentrant=False), ByItsOwnBackward.apply]
)
def test_attentions_dropout_comes_from_the_key_and_is_the_same_backwards(f):
    dropped(npu(1, 2, 4))  # The device's generator has then moved on.
    before, x = torch.npu.get_rng_state(), array(npu(1, 16, 4).abs())
    apply, *state = to_jax(Module(lambda self, x: f(x), place=npu(1)))
    step = jax.jit(jax.value_and_grad(lambda x, key: apply(*state, x, key=key)[0].sum()))
    (total, gradient), (other, _) = (step(x, jax.random.key(n)) for n in range(2))
    np.testing.assert_allclose(np.vdot(gradient, x), total, 1e-5)  # It is linear, for fixed masks.
    assert total != other and torch.equal(before, torch.npu.get_rng_state())


def test_an_operator_with_no_backward_pass_has_none_here():
    apply, *state = to_jax(of_function(lambda x: torch_npu.npu_add_rms_norm(x, x, x[0])[0].sum()))
    with pytest.raises(RuntimeError, match="derivative of npu_add_rms_norm"):
        jax.grad(lambda x: apply(*state, x)[0])(array(npu(2, 4)))


def test_transformers_flash_attention_and_its_cached_mask():
    from transformers.integrations import npu_flash_attention

    from tests.to_jax.models import inputs_for, model_of

    npu_flash_attention.ATTN_MASK_NPU_CACHE.clear()
    model = model_of("llama", attn_implementation="flash_attention_2", dtype=HALF).npu().eval()
    inputs = {name: tensor.npu() for name, tensor in inputs_for("llama").items()}
    apply, params, buffers = to_jax(model)
    output, _ = apply(params, buffers, inputs["input_ids"])
    assert_close(output.logits, model(inputs["input_ids"]).logits, tolerance=5e-3)
    with pytest.raises(RuntimeError, match=r"(?s)torch.where.*File .*transformers"):
        apply(params, buffers, **inputs)


def test_torchairs_back_end_trains_as_the_stand_in_does():
    torch.manual_seed(0)
    config = torchair.CompilerConfig()
    config.experimental_config.frozen_parameter = True
    backend = torchair.get_npu_backend(compiler_config=config)
    block, runs = Block().npu(), []
    eager = copy.deepcopy(block)
    for model, forward in (
        (block, torch.compile(block, backend=backend, fullgraph=True)),
        (eager, eager),
    ):
        optimizer = torch_npu.optim.NpuFusedAdamW(model.parameters(), 0.01)
        for length in (4, 4, 5):
            optimizer.zero_grad()
            loss = forward(npu(3, length, 8))
            loss.backward()
            optimizer.step()
        runs.append((loss, model.state_dict()))
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)
