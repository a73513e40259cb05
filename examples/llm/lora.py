"""LoRA in peft's format. A frozen `weight` acts as `weight + scale * b @ a`."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from llm.layout import Tensors
from llm.llama import Adapter, Experts, Linear, Weights, map_linears

SETTINGS_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE = "base_model_name_or_path"
_PREFIX = "base_model.model."
# peft's settings that are read here, or that change nothing. Any other must be off.
_UNDERSTOOD = {"r", "lora_alpha", "use_rslora", BASE, "lora_dropout", "eva_config"}
_UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_UNDERSTOOD |= {"task_type", "auto_mapping", "peft_version", "inference_mode"}
_UNDERSTOOD |= {"megatron_core", "qalora_group_size"}
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The other ways to start, such as PiSSA, also change the frozen weights.
    "init_lora_weights": [True, False, "gaussian", "orthogonal", "eva", "mica", "nora"],
}

Adapters = dict[str, Adapter]  # By the name of a module in the checkpoint.


@dataclass(frozen=True)
class Settings:
    stored: dict[str, Any] = field(hash=False)  # peft's file.

    def __post_init__(self) -> None:
        for name, value in self.stored.items():
            is_harmless = name in _UNDERSTOOD or not value
            if not (value in _ALLOWED[name] if name in _ALLOWED else is_harmless):
                raise ValueError(f"the adapter's {name} is {value!r}, which is not implemented")

    @property
    def rank(self) -> int:
        return self.stored.get("r", 8)

    @property
    def scale(self) -> float:
        divisor = self.rank**0.5 if self.stored.get("use_rslora") else self.rank
        return self.stored.get("lora_alpha", 8) / divisor


def _modules(layer: Any) -> list[str]:
    """Those whose weights a linear layer of a layout joins."""
    return [name.removesuffix(".weight") for name in layer.weight.names]


def _shapes(layout: Any) -> dict[str, tuple[int, ...]]:
    """Of the modules in a part of a layout that can have adapters."""
    nodes = jax.tree.leaves(layout, is_leaf=lambda node: isinstance(node, Linear))
    layers = [node for node in nodes if isinstance(node, Linear)]
    return {module: layer.weight.shape for layer in layers for module in _modules(layer)}


def initial(layout: Weights, rank: int, seed: int) -> tuple[Settings, Adapters]:
    """For attention's layers and, in a model without experts, the MLPs'. At first `b` is 0."""
    has_experts = any(isinstance(layer.mlp, Experts) for layer in layout.layers)
    targets = [layer.attention if has_experts else layer for layer in layout.layers]
    random, adapters = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in _shapes(targets).items():
        a = random.uniform(-1, 1, (rank, inputs)) / math.sqrt(inputs)
        adapters[module] = Adapter(jnp.array(a, jnp.float32), jnp.zeros((outputs, rank)))
    names = sorted({module.rpartition(".")[2] for module in adapters})
    stored = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": names}
    return Settings(stored | {"r": rank, "lora_alpha": rank}), adapters


def check_trainable(layout: Weights, adapters: Adapters) -> None:
    if others := adapters.keys() - _shapes(layout.layers).keys():
        raise ValueError(f"the adapter of {min(others)} cannot be trained; leave out --lora-rank")


def attached(layout: Weights, scale: float, weights: Weights, adapters: Adapters) -> Weights:
    """The weights as `llama.py` takes them. The adapters are float32, and are rounded here."""

    def with_adapters(layer: Linear, stored: Linear) -> Linear:
        own = [adapters.get(module) for module in _modules(stored)]
        present = next(filter(None, own), None)
        if present is None:
            return layer
        # peft may have given an adapter to the gate and none to the half that is joined to it.
        absent = Adapter(present.a, jnp.zeros_like(present.b))
        dtype, rounded = layer.weight.dtype, []
        for a, b in (adapter or absent for adapter in own):
            rounded.append(Adapter(a.astype(dtype), (scale * b).astype(dtype)))
        return layer._replace(adapters=tuple(rounded))

    return map_linears(with_adapters, weights, layout)


def as_tensors(adapters: Adapters) -> Tensors:
    tensors = {}
    for module, (a, b) in adapters.items():
        tensors[f"{_PREFIX}{module}.lora_A.weight"] = np.asarray(a)
        tensors[f"{_PREFIX}{module}.lora_B.weight"] = np.asarray(b)
    return tensors


def from_tensors(stored: Tensors, model: Tensors) -> Adapters:
    """Each must fit one of the model's weights."""
    adapters = {}
    for name in stored:
        module, _, matrix = name.removeprefix(_PREFIX).partition(".lora_")
        a, b = (stored.get(f"{_PREFIX}{module}.lora_{letter}.weight") for letter in "AB")
        weight = model.get(f"{module}.weight")
        is_plain = module.endswith("_proj") and matrix in ("A.weight", "B.weight")
        if a is None or b is None or weight is None or not is_plain:
            raise ValueError(f"the adapter's {name} is not implemented, or fits no weight")
        if (len(b), a.shape[-1]) != weight.shape:
            raise ValueError(f"the adapter's {name} does not fit a weight of shape {weight.shape}")
        if matrix == "A.weight":
            adapters[module] = Adapter(jnp.array(a, jnp.float32), jnp.array(b, jnp.float32))
    return adapters


def added(weight: np.ndarray, scale: float, adapter: Adapter) -> np.ndarray:
    return weight.astype(np.float32) + scale * (np.asarray(adapter.b) @ np.asarray(adapter.a))
