"""What a Hugging Face `config.json` means for `llama.py`: its `Config`, and its weights' names."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from llama import Config, Params

Settings = dict[str, Any]

# The values that transformers gives to what a file leaves out, other than the main sizes.
DEFAULTS: dict[str, Settings] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
# Settings that change the model or its training, and the one value of each that is implemented.
FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "use_sliding_window": False,
    "output_router_logits": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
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
    settings = DEFAULTS[stored["model_type"]] | stored
    for name, value in FIXED.items():
        if settings.get(name) is not None:
            _require(name, settings[name], value)
    for kind in settings.get("layer_types") or []:
        _require("layer_types", kind, "full_attention")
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
    pad_token = settings.get("pad_token_id")
    return Config(
        head_dim=settings["head_dim"],
        frequencies=tuple(_frequencies(settings).tolist()),
        epsilon=settings.get("rms_norm_eps", 1e-6),
        pad_token=None if pad_token is None else pad_token % settings["vocab_size"],
        experts_per_token=settings.get("num_experts_per_tok", 0),
        normalizes_router=settings.get("norm_topk_prob", False),
    )


def _frequencies(settings: Settings) -> np.ndarray:
    name = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    rope = settings.get(name) or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require(f"{name}.rope_type", kind, "default", "llama3")
    _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    base = rope.get("rope_theta") or settings.get("rope_theta") or 10000
    width = settings["head_dim"]
    frequencies = float(base) ** -(np.arange(0, width, 2) / width)
    if kind == "default":
        return frequencies
    # Llama 3 slows the waves that turn only a few times within its original context.
    original = "original_max_position_embeddings"
    context = settings.get(original) or rope.get(original) or settings["max_position_embeddings"]
    turns = context * frequencies / (2 * np.pi)
    bounds = rope["low_freq_factor"], rope["high_freq_factor"]
    return frequencies * np.interp(turns, bounds, (1 / rope["factor"], 1))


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
    is_llama = settings["model_type"] == "llama"

    def stored(modules: list[str], *shape: int, kind: str = "weight", experts: int = 0) -> Stored:
        return Stored([f"model.layers.{index}.{m}.{kind}" for m in modules], shape, experts)

    def linear(modules: list[str], outputs: int, inputs: int, has_bias: Any) -> Params:
        bias = {"bias": stored(modules, outputs, kind="bias")} if has_bias else {}
        return {"weight": stored(modules, outputs, inputs), **bias}

    query_width = settings["num_attention_heads"] * head_dim
    key_width = settings["num_key_value_heads"] * head_dim
    has_bias = settings.get("attention_bias")
    attention: Params = {
        "q": linear(["self_attn.q_proj"], query_width, width, has_bias),
        "k": linear(["self_attn.k_proj"], key_width, width, has_bias),
        "v": linear(["self_attn.v_proj"], key_width, width, has_bias),
        "o": linear(["self_attn.o_proj"], width, query_width, has_bias),
    }
    if not is_llama:
        attention |= {
            name: stored([f"self_attn.{name}"], head_dim) for name in ("q_norm", "k_norm")
        }
    layer = {
        "attention_norm": stored(["input_layernorm"], width),
        "attention": attention,
        "mlp_norm": stored(["post_attention_layernorm"], width),
    }
    if _has_experts(settings, index):
        count, inner = settings["num_experts"], settings["moe_intermediate_size"]
        gate, up, down = (f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
        layer["experts"] = {
            "router": stored(["mlp.gate"], count, width),
            "gate_up": stored([gate, up], inner, width, experts=count),
            "down": stored([down], width, inner, experts=count),
        }
    else:
        inner, has_bias = settings["intermediate_size"], is_llama and settings.get("mlp_bias")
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
