"""LoRA: a frozen `weight` acts as `weight + b @ a`, and only the thin `a` and `b` are trained.

The adapters are a dict from the name of a module in the checkpoint to its `(a, b)`.
"""

import math
from typing import Any

import jax
import numpy as np

from llm.config import Settings
from llm.llama import Params

Adapters = dict[str, tuple[Any, Any]]

SETTINGS_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# peft's settings that `merged` reads, or that change nothing. Any other must be off.
_UNDERSTOOD = {"r", "lora_alpha", "use_rslora", "base_model_name_or_path", "lora_dropout"}
_UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_UNDERSTOOD |= {"task_type", "auto_mapping", "peft_version", "inference_mode"}
_UNDERSTOOD |= {"megatron_core", "qalora_group_size"}
_ALLOWED: Settings = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian"],
}


def _is_linear(node: Any) -> bool:
    return isinstance(node, dict) and "weight" in node


def _modules(stored: Params) -> list[str]:
    """Those whose weights a linear layer joins."""
    return [name.removesuffix(".weight") for name in stored["weight"].names]


def initial(layout: Params, rank: int, seed: int) -> Adapters:
    """For attention's layers and, in a model without experts, the MLPs'. At first `b` is 0."""
    has_experts = any("experts" in layer for layer in layout["layers"])
    targets = [layer["attention"] if has_experts else layer for layer in layout["layers"]]
    random, adapters = np.random.default_rng(seed), {}
    for stored in filter(_is_linear, jax.tree.leaves(targets, _is_linear)):
        outputs, inputs = stored["weight"].shape
        for module in _modules(stored):
            a = random.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
            adapters[module] = a.astype(np.float32), np.zeros((outputs, rank), np.float32)
    return jax.device_put(adapters)


def attached(layout: Params, params: Params, adapters: Adapters) -> Params:
    """The parameters as `llama.py` takes them. The adapters are float32, and are rounded here."""

    def with_adapters(stored: Any, layer: Any) -> Any:
        if not (_is_linear(stored) and _modules(stored)[0] in adapters):
            return layer
        own = [adapters[module] for module in _modules(stored)]
        return layer | {"adapters": jax.tree.map(lambda m: m.astype(layer["weight"].dtype), own)}

    return jax.tree.map(with_adapters, layout, params, is_leaf=_is_linear)


def as_stored(adapters: Adapters, base: str) -> tuple[Settings, dict[str, np.ndarray]]:
    """peft's settings and tensors."""
    tensors = {}
    for module, (a, b) in adapters.items():
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = np.asarray(a)
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = np.asarray(b)
    (rank,) = {len(a) for a, _ in adapters.values()}
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    targets = sorted({module.rpartition(".")[2] for module in adapters})
    return settings | {"r": rank, "lora_alpha": rank, "target_modules": targets}, tensors


def check(settings: Settings) -> None:
    for name, value in settings.items():
        is_plain = value in _ALLOWED[name] if name in _ALLOWED else name in _UNDERSTOOD or not value
        if not is_plain:
            raise ValueError(f"the adapter's {name} is {value!r}, which is not implemented")


def merged(
    tensors: dict[str, np.ndarray], settings: Settings, stored: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """A model's `tensors`, with the `stored` adapters added to them."""
    rank, tensors = settings.get("r", 8), dict(tensors)
    scale = settings.get("lora_alpha", 8) / (rank**0.5 if settings.get("use_rslora") else rank)
    for name in stored:
        module, _, matrix = name.removeprefix(_PREFIX).partition(".lora_")
        a, b = (stored.get(f"{_PREFIX}{module}.lora_{letter}.weight") for letter in "AB")
        weight = tensors.get(f"{module}.weight")
        if a is None or b is None or weight is None or not module.endswith("_proj"):
            raise ValueError(f"the adapter's {name} is not implemented, or fits no weight")
        if matrix == "A.weight":
            update = b.astype(np.float32) @ a.astype(np.float32)
            tensors[f"{module}.weight"] = weight.astype(np.float32) + scale * update
    return tensors
