"""Where a checkpoint keeps each of `llama.py`'s weights.

A *layout* is a `Weights` that has a `Stored` in the place of each array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from transformers import PreTrainedConfig

from llm.config import GEMMA, head_dim_of
from llm.llama import Attention, Experts, Layer, Linear, Mlp, Weights, quantized

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BITS = {"int8": 8, "int4": 4}  # Of the quantized kinds of weights.

Tensors = dict[str, np.ndarray]  # By their names in a checkpoint.


@dataclass
class Stored:
    """The tensors, each of `shape`, that a checkpoint has for one of our arrays.

    They are joined along their first axis. With `experts`, the joined matrices of each expert are
    transposed and stacked.
    """

    names: list[str]
    shape: tuple[int, ...]
    experts: int = 0

    def join(self, tensors: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate(tensors)
        return joined.reshape(self.experts, -1, self.shape[1]).mT if self.experts else joined

    def split(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array.mT if self.experts else array).reshape(-1, *self.shape)


def weights_from(
    layout: Weights,
    tensor: Callable[[str, tuple[int, ...]], np.ndarray],
    dtype: DTypeLike,
    bits: int | None = None,
) -> Weights:
    """`tensor` gives the checkpoint's tensor of a name and a shape.

    With `bits` each layer is quantized as it is read, so that their floats never add up.
    """

    def array(stored: Stored) -> jax.Array:
        parts = [tensor(name, stored.shape) for name in stored.names]
        return jnp.array(stored.join(parts).astype(dtype, copy=False))

    def read_layer(stored: Layer) -> Layer:
        layer = jax.tree.map(array, stored)
        return layer if bits is None else jax.block_until_ready(quantized(layer, bits))

    others = jax.tree.map(array, layout._replace(layers=[]))
    return others._replace(layers=list(map(read_layer, layout.layers)))


def tensors_from(layout: Weights, weights: Weights) -> Tensors:
    tensors: Tensors = {}
    for stored, array in zip(jax.tree.leaves(layout), jax.tree.leaves(weights), strict=True):
        tensors |= zip(stored.names, stored.split(np.asarray(array)), strict=True)
    return tensors


def layout_of(config: PreTrainedConfig, keeps_head: bool = False) -> Weights:
    """`keeps_head` gives it an output layer of its own, even if the config ties that."""
    table = config.vocab_size, config.hidden_size
    has_head = keeps_head or not config.tie_word_embeddings
    return Weights(
        embedding=_stored([EMBEDDING], table),
        layers=[_layer(config, index) for index in range(config.num_hidden_layers)],
        norm=_stored(["model.norm.weight"], (config.hidden_size,)),
        head=Linear(_stored([HEAD], table)) if has_head else None,
    )


def _stored(names: list[str], shape: tuple[int, ...], experts: int = 0) -> Any:
    """Its type lets it stand for an array."""
    return Stored(names, shape, experts)


def _linear(modules: list[str], outputs: int, inputs: int, has_bias: bool) -> Linear:
    weight = _stored([f"{module}.weight" for module in modules], (outputs, inputs))
    bias = _stored([f"{module}.bias" for module in modules], (outputs,))
    return Linear(weight, bias if has_bias else None)


def _layer(config: PreTrainedConfig, index: int) -> Layer:
    prefix = f"model.layers.{index}"

    def norm(name: str) -> Any:
        return _stored([f"{prefix}.{name}_layernorm.weight"], (config.hidden_size,))

    attention = _attention(config, f"{prefix}.self_attn")
    mlp = (_experts if _has_experts(config, index) else _mlp)(config, f"{prefix}.mlp")
    if config.model_type != GEMMA:
        return Layer(norm("input"), attention, norm("post_attention"), mlp)
    of_updates = norm("post_attention"), norm("post_feedforward")
    return Layer(norm("input"), attention, norm("pre_feedforward"), mlp, *of_updates)


def _attention(config: PreTrainedConfig, prefix: str) -> Attention:
    family, width, head_dim = config.model_type, config.hidden_size, head_dim_of(config)
    query_width = config.num_attention_heads * head_dim
    key_width = config.num_key_value_heads * head_dim
    has_norms = family in ("qwen3", "qwen3_moe", GEMMA)
    output_has_bias = (has_norms or family == "llama") and config.attention_bias
    has_bias = output_has_bias or family == "qwen2"
    return Attention(
        query=_linear([f"{prefix}.q_proj"], query_width, width, has_bias),
        key=_linear([f"{prefix}.k_proj"], key_width, width, has_bias),
        value=_linear([f"{prefix}.v_proj"], key_width, width, has_bias),
        output=_linear([f"{prefix}.o_proj"], width, query_width, output_has_bias),
        query_norm=_stored([f"{prefix}.q_norm.weight"], (head_dim,)) if has_norms else None,
        key_norm=_stored([f"{prefix}.k_norm.weight"], (head_dim,)) if has_norms else None,
    )


def _mlp(config: PreTrainedConfig, prefix: str) -> Mlp:
    width, inner = config.hidden_size, config.intermediate_size
    has_bias = config.model_type == "llama" and config.mlp_bias
    return Mlp(
        gate_up=_linear([f"{prefix}.gate_proj", f"{prefix}.up_proj"], inner, width, has_bias),
        down=_linear([f"{prefix}.down_proj"], width, inner, has_bias),
    )


def _experts(config: PreTrainedConfig, prefix: str) -> Experts:
    count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size

    def names(*parts: str) -> list[str]:
        return [f"{prefix}.experts.{i}.{part}_proj.weight" for i in range(count) for part in parts]

    return Experts(
        router=_stored([f"{prefix}.gate.weight"], (count, width)),
        gate_up=_stored(names("gate", "up"), (inner, width), count),
        down=_stored(names("down"), (width, inner), count),
    )


def _has_experts(config: PreTrainedConfig, index: int) -> bool:
    if config.model_type != "qwen3_moe" or config.num_experts == 0:
        return False
    return (index + 1) % config.decoder_sparse_step == 0 and index not in config.mlp_only_layers
