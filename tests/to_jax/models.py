"""Small models of transformers, each with inputs for which it gives a loss."""

import torch
import transformers

from tests.to_jax.helpers import random

WIDTHS = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
DECODER = WIDTHS | {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
WITHOUT_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
CONFIGS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "qwen3_moe": DECODER | EXPERTS | {"num_experts": 4, "output_router_logits": True},
    "qwen3_next": DECODER
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16, "head_dim": 8}
    | {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "deepseek_v3": DECODER
    | EXPERTS
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 4}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "bert": WIDTHS | WITHOUT_DROPOUT | {"num_attention_heads": 4},
    "whisper": {"vocab_size": 64, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10}
    | {f"{half}_layers": 2 for half in ("encoder", "decoder")}
    | {f"{half}_attention_heads": 4 for half in ("encoder", "decoder")}
    | {f"{half}_ffn_dim": 48 for half in ("encoder", "decoder")}
    | {f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
}
_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
}


def model_of(family, **options):
    """It is in training mode."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    return _CLASSES.get(family, transformers.AutoModelForCausalLM).from_config(config, **options)


def inputs_for(family, batch=2):
    ids = torch.randint(2, 64, (batch, 12), generator=torch.Generator().manual_seed(0))
    if family == "whisper":
        return {"input_features": random(batch, 8, 20), "labels": ids}
    mask = torch.ones_like(ids)
    mask[:, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
