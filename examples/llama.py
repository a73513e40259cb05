"""Llama, Qwen3 and Qwen3-MoE, as plain functions of npujax's operators.

The parameters are a nested dict, with `[out, in]` weights. `pretrained.py` reads and writes them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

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


class Context(NamedTuple):
    """For tokens that follow earlier ones: their positions, and attention over all of them."""

    positions: jax.Array
    attend: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # Called once for each layer.


def linear(layer: Params, x: jax.Array) -> jax.Array:
    if "scale" in layer:  # `generate.py` has quantized the weight, which is then `[in, out]`.
        weight, scale, bias = layer["weight"], layer["scale"], layer.get("bias")
        return npujax.quantized_matmul(x, weight, None, scale, bias, dtype=x.dtype)
    return npujax.linear(x, layer["weight"], layer.get("bias"))


def rotation(config: Config, positions: Any) -> tuple[Any, Any]:
    """The rotary embedding's cosines and sines. Those of NumPy's positions are constants."""
    xp = np if isinstance(positions, np.ndarray) else jnp
    frequencies = np.tile(config.frequencies, 2)  # Both halves of a head turn alike.
    angles = xp.outer(positions.astype(np.float32), frequencies)[None, :, None, :]
    return xp.cos(angles).astype(np.float32), xp.sin(angles).astype(np.float32)


def attention(
    config: Config, layer: Params, x: jax.Array, context: Context | None = None
) -> jax.Array:
    batch, length, _ = x.shape
    query, key, value = (
        linear(layer[name], x).reshape(batch, length, -1, config.head_dim) for name in "qkv"
    )
    if "q_norm" in layer:
        query = npujax.rms_norm(query, layer["q_norm"], epsilon=config.epsilon)
        key = npujax.rms_norm(key, layer["k_norm"], epsilon=config.epsilon)
    cos, sin = rotation(config, context.positions if context else np.arange(length))
    query, key = npujax.rotary_mul(query, cos, sin), npujax.rotary_mul(key, cos, sin)
    if context:
        out = context.attend(query, key, value)
    else:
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


def block(config: Config, layer: Params, x: jax.Array, context: Context | None = None) -> jax.Array:
    normed = npujax.rms_norm(x, layer["attention_norm"], epsilon=config.epsilon)
    attended = attention(config, layer["attention"], normed, context)
    normed, x = npujax.add_rms_norm(attended, x, layer["mlp_norm"], epsilon=config.epsilon)
    if "experts" in layer:
        return x + experts(config, layer["experts"], normed)
    return x + mlp(layer["mlp"], normed)


def hidden(
    config: Config, params: Params, tokens: jax.Array, context: Context | None = None
) -> jax.Array:
    # This is `embedding[tokens]`, with its gradient summed in float32. A bfloat16 sum would stall.
    x = npujax.moe_unpermute(params["embedding"], tokens.ravel()).reshape(*tokens.shape, -1)
    if config.pad_token is not None:  # As in PyTorch, its row is not trained by being looked up.
        x = jnp.where(tokens[..., None] == config.pad_token, jax.lax.stop_gradient(x), x)
    for layer in params["layers"]:
        x = block(config, layer, x, context)
    return npujax.rms_norm(x, params["norm"], epsilon=config.epsilon)


def head(params: Params, x: jax.Array) -> jax.Array:
    weight = params["head" if "head" in params else "embedding"]
    return linear(weight if isinstance(weight, dict) else {"weight": weight}, x)


def logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """`[batch, length]` tokens to `[batch, length, vocabulary]` scores for each one's successor."""
    return head(params, hidden(config, params, tokens))


def loss(config: Config, params: Params, windows: jax.Array) -> jax.Array:
    """The mean loss, in nats, of predicting each token of the windows from those before it."""
    scores = logits(config, params, windows[:, :-1])
    return npujax.cross_entropy(scores, windows[:, 1:], reduction="mean")
