"""From transformers' config of a model to `llama.py`'s. It refuses what that does not implement."""

from typing import Any

from transformers import PreTrainedConfig

from llm.llama import AttentionConfig, Config
from llm.rope import rope_of

GEMMA = "gemma3_text"
FAMILIES = "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", GEMMA  # Qwen2.5's type is "qwen2".
FULL, SLIDING = "full_attention", "sliding_attention"
# Settings that change the model or its training, and the one value of each that is implemented.
FIXED: dict[str, Any] = {
    "attention_dropout": 0,
    "use_bidirectional_attention": False,
    "output_router_logits": False,
    "rope_interleaved": False,
    "quantization_config": None,
    "per_layer_config": None,
    "transformers_weights": None,
    "is_causal": True,
}


def check(stored: dict[str, Any]) -> None:
    """Takes `config.json` as it is, since transformers would forget some of these settings."""
    family = stored.get("model_type")
    _require("model_type", family, *FAMILIES, hint="; `make port` trains any model that traces")
    fixed = dict(FIXED)
    if family == GEMMA:
        fixed["hidden_activation"] = "gelu_pytorch_tanh"
    else:
        fixed["hidden_act"] = "silu"
    if family in ("llama", "qwen3_moe"):
        fixed["use_sliding_window"] = False
    for name, value in fixed.items():
        if stored.get(name) is not None:
            _require(name, stored[name], value)


def config_of(theirs: PreTrainedConfig) -> Config:
    """transformers does not apply Gemma 3's `attn_logit_softcapping`, and so neither does this."""
    is_gemma, pad_token = theirs.model_type == GEMMA, theirs.pad_token_id
    window = None if theirs.model_type == "llama" else theirs.sliding_window
    usual_kinds = [SLIDING if window else FULL] * theirs.num_hidden_layers
    kinds = getattr(theirs, "layer_types", None) or usual_kinds
    head_dim = head_dim_of(theirs)
    theirs.standardize_rope_params()  # As their models do, since it reads more settings by now.

    def attention(kind: str) -> AttentionConfig:
        _require("layer_types", kind, *([FULL, SLIDING] if window else [FULL]))
        parameters = theirs.rope_parameters[kind] if is_gemma else theirs.rope_parameters
        rope = rope_of(parameters, head_dim, theirs.max_position_embeddings)
        width = theirs.query_pre_attn_scalar if is_gemma else head_dim
        scale = rope.amplitude**2 * width**-0.5
        # Their window counts the token itself.
        earlier_tokens = window - 1 if window and kind == SLIDING else None
        return AttentionConfig(tuple(rope.frequencies.tolist()), scale, earlier_tokens)

    return Config(
        attentions=tuple(map(attention, kinds)),
        key_heads=theirs.num_key_value_heads,
        head_dim=head_dim,
        epsilon=theirs.rms_norm_eps,
        pad_token=None if pad_token is None else pad_token % theirs.vocab_size,
        experts_per_token=getattr(theirs, "num_experts_per_tok", 0),
        normalizes_router=getattr(theirs, "norm_topk_prob", False),
        is_gemma=is_gemma,
        soft_cap=theirs.final_logit_softcapping if is_gemma else None,
    )


def head_dim_of(theirs: PreTrainedConfig) -> int:
    return getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads


def _require(name: str, value: Any, *implemented: Any, hint: str = "") -> None:
    if value not in implemented:
        choices = " or ".join(map(repr, implemented))
        refusal = f"the model's {name} is {value!r}, and only {choices} is implemented"
        raise ValueError(refusal + hint)
