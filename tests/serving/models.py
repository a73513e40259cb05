"""Small models with random weights.

Only a last layer has experts. So where a router's near tie goes the other way in 16 bits, that
changes the scores of one token, and not of those after it.
"""

import contextlib

import torch
import transformers

VOCABULARY = 512
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "norm_topk_prob": True}
CONFIGS = {
    "llama": transformers.LlamaConfig(**_SHARED, num_key_value_heads=2),
    # With heads of 128 in bfloat16, graph mode fuses the norms and the rope into a Triton kernel.
    "qwen3": transformers.Qwen3Config(**_SHARED, num_key_value_heads=2, head_dim=128),
    "qwen3-moe": transformers.Qwen3MoeConfig(
        **_SHARED,
        **_EXPERTS,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=8,
        mlp_only_layers=[0],
    ),
    # A card takes only these sizes of the latent keys and their ropes.
    "deepseek-v3": transformers.DeepseekV3Config(
        **_SHARED,
        **_EXPERTS,
        num_key_value_heads=4,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        q_lora_rank=64,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    ),
}


def build(name, dtype):
    """In float32, with weights that `dtype` holds exactly. No norm's or router's are left plain."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += 0.1 * torch.randn_like(tensor)
            tensor.copy_(tensor.to(dtype))
    return model


def scores(model, tokens):
    """For each token, the next one's log-probabilities, and how clear its choice of experts was."""
    margins = torch.full([len(tokens)], torch.inf)
    router = getattr(model.model.layers[-1].mlp, "gate", None)

    def find_margins(router, inputs):
        logits = inputs[0].flatten(0, -2) @ router.weight.T
        margins.copy_(_routing_margins(logits, router, model.config))

    with torch.no_grad(), contextlib.ExitStack() as hooks:
        if router:
            hooks.enter_context(router.register_forward_pre_hook(find_margins))
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1), margins


def _routing_margins(logits, router, config):
    def gap_after(count, values):
        best = values.sort(descending=True).values
        return best[:, count - 1] - best[:, count]

    if config.model_type == "qwen3_moe":
        return gap_after(config.num_experts_per_tok, logits)
    # DeepSeek first chooses a group, by its best two. A sigmoid's slope is at most a quarter.
    by_group = (logits.sigmoid() + router.e_score_correction_bias).unflatten(
        1, [config.n_group, -1]
    )
    group_scores = by_group.topk(2).values.sum(-1)
    chosen = by_group[torch.arange(len(logits)), group_scores.argmax(1)]
    gaps = gap_after(config.topk_group, group_scores), gap_after(config.num_experts_per_tok, chosen)
    return 4 * torch.minimum(*gaps)
