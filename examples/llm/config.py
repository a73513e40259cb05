"""What a Hugging Face `config.json` means for `llama.py`: its `Config`, and its weights' names."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llm.llama import Config, Params
from llm.rope import GEMMA, Settings, rope_of

# The values that transformers gives to what a file leaves out, other than the main sizes.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
_QWEN |= {"sliding_window": 4096, "max_window_layers": 28}
DEFAULTS: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,  # Qwen2.5 has this type too.
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    GEMMA: {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    },
}
# Settings that change the model or its training, and the one value of each that is implemented.
FIXED: Settings = {
    "attention_dropout": 0,
    "use_bidirectional_attention": False,
    "output_router_logits": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "per_layer_config": None,
    "transformers_weights": None,
    "is_causal": True,
}
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"


def _require(name: str, value: Any, *implemented: Any) -> None:
    if value not in implemented:
        choices = " or ".join(map(repr, implemented))
        raise ValueError(f"the model's {name} is {value!r}, and only {choices} is implemented")


def completed(stored: Settings) -> Settings:
    """With the defaults filled in. It refuses what `llama.py` does not implement."""
    _require("model_type", stored.get("model_type"), *DEFAULTS)
    family = stored["model_type"]
    settings = DEFAULTS[family] | stored
    fixed = dict(FIXED)
    if family == GEMMA:
        fixed["hidden_activation"] = "gelu_pytorch_tanh"
    else:
        fixed["hidden_act"] = "silu"
    if family in ("llama", "qwen3_moe"):
        fixed["use_sliding_window"] = False
    for name, value in fixed.items():
        if settings.get(name) is not None:
            _require(name, settings[name], value)
    for name in SIZES:
        if not (isinstance(settings.get(name), int) and settings[name] > 0):
            raise ValueError(f"the model's {name} must be a positive integer: {settings.get(name)}")
    heads = settings["num_attention_heads"]
    settings["head_dim"] = settings.get("head_dim") or settings["hidden_size"] // heads
    settings["num_key_value_heads"] = settings.get("num_key_value_heads") or heads
    if "num_local_experts" in settings:  # transformers 5 writes this name.
        settings["num_experts"] = settings["num_local_experts"]
    return settings


def config_of(settings: Settings) -> Config:
    """transformers does not apply Gemma 3's `attn_logit_softcapping`, and so neither does this."""
    pad_token, is_gemma = settings.get("pad_token_id"), settings["model_type"] == GEMMA

    def with_window(window: int | None) -> Config:
        rope = rope_of(settings, is_sliding=window is not None)
        width = settings["query_pre_attn_scalar" if is_gemma else "head_dim"]
        return Config(
            head_dim=settings["head_dim"],
            frequencies=tuple(rope.frequencies.tolist()),
            epsilon=settings.get("rms_norm_eps", 1e-6),
            pad_token=None if pad_token is None else pad_token % settings["vocab_size"],
            experts_per_token=settings.get("num_experts_per_tok", 0),
            normalizes_router=settings.get("norm_topk_prob", False),
            scale=rope.amplitude**2 * width**-0.5,
            window=None if window is None else window - 1,  # Theirs counts the token itself.
            is_gemma=is_gemma,
            soft_cap=settings.get("final_logit_softcapping") if is_gemma else None,
        )

    layers = tuple(map(with_window, _windows(settings)))
    return layers[0] if len(set(layers)) == 1 else replace(layers[0], layers=layers)


def _windows(settings: Settings) -> list[int | None]:
    """Each layer's sliding window, or None."""
    family, layers = settings["model_type"], range(settings["num_hidden_layers"])
    has_window = family in ("mistral", GEMMA) or settings.get("use_sliding_window")
    window = settings.get("sliding_window") if has_window else None
    if kinds := settings.get("layer_types"):
        _require("count of layer_types", len(kinds), len(layers))
        implemented = ["full_attention", "sliding_attention"] if window else ["full_attention"]
        for kind in kinds:
            _require("layer_types", kind, *implemented)
        return [window if kind == "sliding_attention" else None for kind in kinds]
    if family == GEMMA:
        return [window if (i + 1) % settings["sliding_window_pattern"] else None for i in layers]
    first = 0 if family == "mistral" else settings.get("max_window_layers", 0)
    return [window if i >= first else None for i in layers]


@dataclass
class Stored:
    """The tensors, each of `shape`, that a checkpoint has for one parameter.

    They are joined along their first axis. With `experts`, the names have a place for the expert's
    number, and the joined matrices are transposed and stacked.
    """

    names: list[str]
    shape: tuple[int, ...]
    experts: int = 0

    def all_names(self) -> list[str]:
        return [name.format(expert) for expert in range(self.experts or 1) for name in self.names]

    def join(self, tensors: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(tensors)
        return joined.reshape(self.experts, -1, self.shape[1]).mT if self.experts else joined

    def split(self, param: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(param.mT if self.experts else param).reshape(-1, *self.shape)


def layout_of(settings: Settings) -> Params:
    """The parameters' tree, with a `Stored` for each."""
    width, vocabulary = settings["hidden_size"], settings["vocab_size"]
    layout = {
        "embedding": Stored(["model.embed_tokens.weight"], (vocabulary, width)),
        "layers": [_layer(settings, index) for index in range(settings["num_hidden_layers"])],
        "norm": Stored(["model.norm.weight"], (width,)),
    }
    if not settings.get("tie_word_embeddings"):
        layout["head"] = Stored(["lm_head.weight"], (vocabulary, width))
    return layout


def _layer(settings: Settings, index: int) -> Params:
    width, head_dim = settings["hidden_size"], settings["head_dim"]
    family = settings["model_type"]

    def stored(modules: list[str], *shape: int, kind: str = "weight", experts: int = 0) -> Stored:
        return Stored([f"model.layers.{index}.{m}.{kind}" for m in modules], shape, experts)

    def linear(modules: list[str], outputs: int, inputs: int, has_bias: Any) -> Params:
        bias = {"bias": stored(modules, outputs, kind="bias")} if has_bias else {}
        return {"weight": stored(modules, outputs, inputs), **bias}

    query_width = settings["num_attention_heads"] * head_dim
    key_width = settings["num_key_value_heads"] * head_dim
    output_has_bias = family not in ("mistral", "qwen2") and settings.get("attention_bias")
    has_bias = output_has_bias or family == "qwen2"
    attention: Params = {
        "q": linear(["self_attn.q_proj"], query_width, width, has_bias),
        "k": linear(["self_attn.k_proj"], key_width, width, has_bias),
        "v": linear(["self_attn.v_proj"], key_width, width, has_bias),
        "o": linear(["self_attn.o_proj"], width, query_width, output_has_bias),
    }
    if family in ("qwen3", "qwen3_moe", GEMMA):
        attention |= {
            name: stored([f"self_attn.{name}"], head_dim) for name in ("q_norm", "k_norm")
        }
    layer = {
        "attention_norm": stored(["input_layernorm"], width),
        "attention": attention,
        "mlp_norm": stored(["post_attention_layernorm"], width),
    }
    if family == GEMMA:
        layer["attended_norm"] = layer["mlp_norm"]
        layer["mlp_norm"] = stored(["pre_feedforward_layernorm"], width)
        layer["update_norm"] = stored(["post_feedforward_layernorm"], width)
    if _has_experts(settings, index):
        count, inner = settings["num_experts"], settings["moe_intermediate_size"]
        gate, up, down = (f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
        layer["experts"] = {
            "router": stored(["mlp.gate"], count, width),
            "gate_up": stored([gate, up], inner, width, experts=count),
            "down": stored([down], width, inner, experts=count),
        }
    else:
        inner = settings["intermediate_size"]
        has_bias = family == "llama" and settings.get("mlp_bias")
        layer["mlp"] = {
            "gate_up": linear(["mlp.gate_proj", "mlp.up_proj"], inner, width, has_bias),
            "down": linear(["mlp.down_proj"], width, inner, has_bias),
        }
    return layer


def _has_experts(settings: Settings, index: int) -> bool:
    if settings["model_type"] != "qwen3_moe" or settings["num_experts"] == 0:
        return False
    is_sparse = (index + 1) % settings.get("decoder_sparse_step", 1) == 0
    return is_sparse and index not in (settings.get("mlp_only_layers") or [])
