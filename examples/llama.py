"""Llama, Qwen3 and Qwen3-MoE, as plain functions of npujax's operators.

The parameters are a nested dict, with `[out, in]` weights. `pretrained.py` reads and writes them.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import npujax

Params = dict[str, Any]


@dataclass(frozen=True)
class Config:
    """What the parameters' shapes do not say."""

    head_dim: int
    frequencies: tuple[float, ...]  # Of the rotary embedding, in radians for each position.
    epsilon: float
    pad_token: int | None = None
    experts_per_token: int = 0
    normalizes_router: bool = False


def linear(layer: Params, x: jax.Array) -> jax.Array:
    return npujax.linear(x, layer["weight"], layer.get("bias"))


def attention(config: Config, layer: Params, x: jax.Array) -> jax.Array:
    batch, length, _ = x.shape
    query, key, value = (
        linear(layer[name], x).reshape(batch, length, -1, config.head_dim) for name in "qkv"
    )
    if "q_norm" in layer:
        query = npujax.rms_norm(query, layer["q_norm"], epsilon=config.epsilon)
        key = npujax.rms_norm(key, layer["k_norm"], epsilon=config.epsilon)
    frequencies = np.tile(config.frequencies, 2)  # Both halves of a head turn alike.
    angles = np.outer(np.arange(length), frequencies).reshape(1, length, 1, -1)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    query, key = npujax.rotary_mul(query, cos, sin), npujax.rotary_mul(key, cos, sin)
    out = npujax.attention(query, key, value, is_causal=True)
    return linear(layer["o"], out.reshape(batch, length, -1))


def mlp(layer: Params, x: jax.Array) -> jax.Array:
    return linear(layer["down"], npujax.swiglu(linear(layer["gate_up"], x)))


def experts(config: Config, layer: Params, x: jax.Array) -> jax.Array:
    """The experts' weights are stacked, as `[experts, in, out]`."""
    tokens = x.reshape(-1, x.shape[-1])
    scores = npujax.linear(tokens, layer["router"]).astype(jnp.float32)
    probs, chosen = jax.lax.top_k(jax.nn.softmax(scores), config.experts_per_token)
    if config.normalizes_router:
        probs /= probs.sum(-1, keepdims=True)
    copies, positions, sizes = npujax.moe_permute(tokens, chosen, len(layer["router"]))
    hidden = npujax.swiglu(npujax.grouped_matmul(copies, layer["gate_up"], sizes))
    copies = npujax.grouped_matmul(hidden, layer["down"], sizes)
    return npujax.moe_unpermute(copies, positions, probs).reshape(x.shape)


def block(config: Config, layer: Params, x: jax.Array) -> jax.Array:
    normed = npujax.rms_norm(x, layer["attention_norm"], epsilon=config.epsilon)
    attended = attention(config, layer["attention"], normed)
    normed, x = npujax.add_rms_norm(attended, x, layer["mlp_norm"], epsilon=config.epsilon)
    if "experts" in layer:
        return x + experts(config, layer["experts"], normed)
    return x + mlp(layer["mlp"], normed)


def logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """`[batch, length]` tokens to `[batch, length, vocabulary]` scores for each one's successor."""
    x = params["embedding"][tokens]
    if config.pad_token is not None:  # As in PyTorch, its row is not trained by being looked up.
        x = jnp.where(tokens[..., None] == config.pad_token, jax.lax.stop_gradient(x), x)
    for layer in params["layers"]:
        x = block(config, layer, x)
    x = npujax.rms_norm(x, params["norm"], epsilon=config.epsilon)
    return npujax.linear(x, params["head" if "head" in params else "embedding"])


def loss(config: Config, params: Params, windows: jax.Array) -> jax.Array:
    """The mean loss, in nats, of predicting each token of the windows from those before it."""
    scores = logits(config, params, windows[:, :-1])
    return npujax.cross_entropy(scores, windows[:, 1:], reduction="mean")
