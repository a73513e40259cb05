"""transformers' models train on `npu`, through Ascend's operators, with the CPU's losses."""

from collections import Counter

import pytest
import torch
import torch_npu
import transformers
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_moe import modeling_qwen3_moe

from npujax.torch._bridge import dispatch

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def losses(config, device, attention, padding):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.to(device)
    tokens, shown = torch.randint(50, (3, 12)), torch.ones(3, 12, dtype=int)
    if padding:
        shown[0, 7:] = shown[2, :4] = 0
    # The first token after padding would be predicted from padding.
    labels = tokens.masked_fill((shown == 0) | (shown.roll(1, 1) == 0), -100)
    optimizer, history = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(5):
        loss = model(tokens.to(device), shown.to(device), labels=labels.to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    assert history[-1] < history[0] - 0.5
    return history


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each of Ascend's operators."""
    counts, results_of = Counter(), dispatch.results_of

    def counted(call, *rest):
        counts[call.name] += not call.pullbacks
        return results_of(call, *rest)

    monkeypatch.setattr(dispatch, "results_of", counted)
    return counts


@pytest.mark.parametrize("padding", [False, True])
def test_flash_attention_2(padding, calls):
    expected = losses(transformers.LlamaConfig(**SIZES), "cpu", "eager", padding)
    got = losses(transformers.LlamaConfig(**SIZES), "npu", "flash_attention_2", padding)
    assert got == pytest.approx(expected, abs=1e-4)
    assert calls == {"npu_fusion_attention": 10}


def norm(self, x):
    return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]


def rotate(query, key, cos, sin):
    return [torch_npu.npu_rotary_mul(x, cos[:, None], sin[:, None]) for x in (query, key)]


def mlp(self, x):
    return self.down_proj(torch_npu.npu_swiglu(torch.cat([self.gate_proj(x), self.up_proj(x)], -1)))


def by_groups(x, weight, counts, group_type):
    options = {"group_list": counts, "group_list_type": 1, "split_item": 2}
    return torch_npu.npu_grouped_matmul([x], [weight], group_type=group_type, **options)[0]


class GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, counts):
        ctx.save_for_backward(x, weight, counts)
        return by_groups(x, weight, counts, 0)

    @staticmethod
    def backward(ctx, grad):
        x, weight, counts = ctx.saved_tensors
        return by_groups(grad, weight.mT, counts, 0), by_groups(x.T, grad, counts, 2), None


def experts(self, x, chosen, probs):
    copies, positions = torch_npu.npu_moe_token_permute(x, chosen.int())
    counts = torch.histc(chosen, self.num_experts, 0, self.num_experts)
    hidden = torch_npu.npu_swiglu(GroupedMatmul.apply(copies, self.gate_up_proj.mT, counts))
    copies = GroupedMatmul.apply(hidden, self.down_proj.mT, counts)
    return torch_npu.npu_moe_token_unpermute(copies, positions, probs)


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3Moe"])
def test_a_model_patched_as_training_frameworks_do(name, calls, monkeypatch):
    is_moe = name == "Qwen3Moe"
    module = modeling_qwen3_moe if is_moe else modeling_qwen3
    options = SIZES | (EXPERTS | {"mlp_only_layers": [0]} if is_moe else {})
    make_config = getattr(transformers, f"{name}Config")
    expected = losses(make_config(**options), "cpu", "eager", padding=True)
    monkeypatch.setattr(getattr(module, f"{name}RMSNorm"), "forward", norm)
    monkeypatch.setattr(getattr(module, f"{name}MLP"), "forward", mlp)
    monkeypatch.setattr(module, "apply_rotary_pos_emb", rotate)
    monkeypatch.setattr(modeling_qwen3_moe.Qwen3MoeExperts, "forward", experts)
    got = losses(make_config(**options), "npu", "flash_attention_2", padding=True)
    assert got == pytest.approx(expected, abs=1e-4)
    assert {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"} <= set(calls)
    assert calls["npu_grouped_matmul"] == (5 * 6 if is_moe else 0)
