"""Operators that PyTorch lacks, against the layers of transformers' models that they stand for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import npujax
from npujax import reference
from tests.helpers import assert_near, f64, normal, torch

pytestmark = pytest.mark.slow


@pytest.fixture(params=[npujax, reference], ids=["operator", "reference"])
def ours(request):
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


def assert_same_experts(got, weights, ids):
    """transformers leaves a token's experts in any order."""
    order, their_order = np.argsort(got[1]), np.argsort(ids.numpy())
    assert_array_equal(np.sort(got[1]), np.sort(ids.numpy()))
    expected = np.take_along_axis(f64(weights), their_order, 1)
    assert_near(np.take_along_axis(np.float32(got[0]), order, 1), expected, 2)


@pytest.mark.parametrize("normalize", [False, True])
def test_moe_gate_is_the_router_of_deepseek_v3(ours, normalize):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    sizes = {"n_routed_experts": 24, "num_experts_per_tok": 5, "n_group": 6, "topk_group": 2}
    weighing = {"norm_topk_prob": normalize, "routed_scaling_factor": 2.5}
    router = deepseek.DeepseekV3TopkRouter(
        deepseek.DeepseekV3Config(hidden_size=8, **sizes, **weighing)
    )
    router.weight.normal_(std=0.5)
    bias = router.e_score_correction_bias.normal_(std=0.3).numpy()
    logits, *expected = router(torch.randn(50, 8))
    options = {"score": "sigmoid", "groups": 6, "top_groups": 2, "group_score": "top2"}
    got = ours.moe_gate(logits.numpy(), 5, bias=bias, normalize=normalize, scale=2.5, **options)
    assert_same_experts(got, *expected)


def test_moe_gate_is_the_router_of_qwen3(ours):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    sizes = {"hidden_size": 8, "num_experts": 24, "num_experts_per_tok": 5}
    router = qwen.Qwen3MoeTopKRouter(qwen.Qwen3MoeConfig(**sizes, norm_topk_prob=True))
    router.weight.normal_(std=0.5)
    logits, *expected = router(torch.randn(50, 8))
    assert_same_experts(ours.moe_gate(logits.numpy(), 5, normalize=True), *expected)


@pytest.mark.parametrize("alternates", [False, True], ids=["Qwen2-VL", "Qwen3-VL"])
def test_rotary_sections_are_those_of_qwens_vision_models(ours, alternates):
    from transformers.models.qwen2_vl import modeling_qwen2_vl as qwen2
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    settings = {"hidden_size": 32, "num_attention_heads": 2, "rope_parameters": rope}
    if alternates:
        layer = qwen3.Qwen3VLTextRotaryEmbedding(qwen3.Qwen3VLTextConfig(**settings, head_dim=16))
    else:
        layer = qwen2.Qwen2VLRotaryEmbedding(qwen2.Qwen2VLTextConfig(**settings))
    x, positions = torch.randn(1, 2, 7, 16), torch.randint(9, (3, 1, 7))
    expected, _ = qwen3.apply_rotary_pos_emb(x, x, *layer(x, positions))

    angles = torch.arange(9)[:, None] * layer.inv_freq
    table = torch.cat([angles.cos(), angles.sin()], 1).numpy()
    options = {"sections": [4, 2, 2], "alternate_sections": alternates}
    got = ours.rotary_embedding(
        x[0].numpy().swapaxes(0, 1), positions[:, 0].numpy(), table, **options
    )
    assert_near(np.float32(got), f64(expected[0]).swapaxes(0, 1))


def test_index_top_k_is_the_indexer_of_deepseek_v32(ours):
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

    sizes = {"index_n_heads": 16, "index_head_dim": 8, "qk_rope_head_dim": 4, "index_topk": 5}
    config = deepseek.DeepseekV32Config(hidden_size=12, q_lora_rank=6, **sizes)
    indexer = deepseek.DeepseekV32Indexer(config, 0)
    hidden, residual = (torch.tensor(normal(width, (2, 11, width))) for width in (12, 6))
    no_turn = torch.ones(2, 11, 4), torch.zeros(2, 11, 4)
    expected = indexer(hidden, residual, no_turn, torch.arange(12).expand(2, 12))

    query = indexer.wq_b(residual).view(2, 11, 16, 8)
    key, weights = indexer.k_norm(indexer.wk(hidden))[:, :, None], indexer.weights_proj(hidden)
    indices, _ = ours.index_top_k(query.numpy(), key.numpy(), weights.numpy(), 5)
    assert_array_equal(np.sort(indices), np.sort(expected.numpy()))


def test_the_convolution_and_the_delta_rule_are_qwen3_nexts_layer(ours):
    from transformers.models.qwen3_next import modeling_qwen3_next as qwen

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    widths = {"hidden_size": 16, "linear_key_head_dim": 6, "linear_value_head_dim": 5}
    layer = qwen.Qwen3NextGatedDeltaNet(qwen.Qwen3NextConfig(**heads, **widths), layer_idx=0)
    hidden = torch.randn(2, 150, 16)
    projections = layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    *mixed, gate, beta, rate = layer.fix_query_key_value_ordering(*projections)
    log_decay = -layer.A_log.exp() * torch.nn.functional.softplus(rate + layer.dt_bias)

    x = torch.cat([part.flatten(2) for part in mixed], -1).numpy()
    y, _ = ours.causal_conv1d(x, layer.conv1d.weight[:, 0].T.numpy())
    y = np.float32(y) / (1 + np.exp(-np.float32(y)))
    query, key = (part.reshape(2, 150, 2, 6) for part in (y[..., :12], y[..., 12:24]))
    query, key = (a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (query, key))
    value = y[..., 24:].reshape(2, 150, 4, 5)
    out, _ = ours.gated_delta_rule(query, key, value, log_decay.numpy(), beta.sigmoid().numpy())

    normed = layer.norm(torch.tensor(np.float32(out)).reshape(-1, 5), gate.reshape(-1, 5))
    assert_near(layer.out_proj(normed.reshape(2, 150, 20)).numpy(), f64(layer(hidden)), 64)
