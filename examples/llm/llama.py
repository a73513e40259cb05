"""Llama, Mistral, Qwen and Gemma 3, as plain functions of npujax's operators.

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
    scale: float | None = None  # Of attention's logits. None means `head_dim ** -0.5`.
    window: int | None = None  # How many earlier tokens a token sees. None means all.
    is_gemma: bool = False
    soft_cap: float | None = None  # Of the final logits.
    layers: tuple["Config", ...] = ()  # Each layer's own, if their windows or frequencies differ.


class Context(NamedTuple):
    """For a row that is not just one whole sequence, but several or the rest of one."""

    positions: jax.Array
    attend: Callable[..., jax.Array]  # Each layer calls it in place of `npujax.attention`.


class Pack(NamedTuple):
    """Sequences end to end, and then padding."""

    tokens: Any
    labels: Any  # The token that follows each, or -100 where the model is not to learn it.
    positions: Any  # Each token's, within its sequence.
    lengths: Any  # Each sequence's, and then zeros.


def linear(layer: Params, x: jax.Array) -> jax.Array:
    if "scale" in layer:  # `generate.py` has quantized the weight, which is then `[in, out]`.
        weight, scale, bias = layer["weight"], layer["scale"], layer.get("bias")
        return npujax.quantized_matmul(x, weight, None, scale, bias, dtype=x.dtype)
    y = npujax.linear(x, layer["weight"], layer.get("bias"))
    if "adapters" in layer:  # `lora.py` has given each part of the weight two thin matrices.
        updates = [npujax.linear(npujax.linear(x, a), b) for a, b in layer["adapters"]]
        y += jnp.concatenate(updates, -1)
    return y


def gain(config: Config, weight: jax.Array) -> jax.Array:
    """Gemma stores a norm's weight as its difference from 1."""
    return 1 + weight.astype(jnp.float32) if config.is_gemma else weight


def norm(config: Config, weight: jax.Array, x: jax.Array) -> jax.Array:
    return npujax.rms_norm(x, gain(config, weight), epsilon=config.epsilon)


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
        query, key = norm(config, layer["q_norm"], query), norm(config, layer["k_norm"], key)
    cos, sin = rotation(config, context.positions if context else np.arange(length))
    query, key = npujax.rotary_mul(query, cos, sin), npujax.rotary_mul(key, cos, sin)
    attend = context.attend if context else npujax.attention
    options: Any = {"is_causal": True, "scale": config.scale, "local_window_size": config.window}
    out = attend(query, key, value, **options)
    return linear(layer["o"], out.reshape(batch, length, -1))


def mlp(layer: Params, x: jax.Array, is_gemma: bool = False) -> jax.Array:
    gate_up = linear(layer["gate_up"], x)
    gated = npujax.geglu(gate_up, activate_left=True) if is_gemma else npujax.swiglu(gate_up)
    return linear(layer["down"], gated)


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
    normed = norm(config, layer["attention_norm"], x)
    attended = attention(config, layer["attention"], normed, context)
    if config.is_gemma:  # It also normalizes what each half of a block adds.
        attended = norm(config, layer["attended_norm"], attended)
    mlp_gain = gain(config, layer["mlp_norm"])
    normed, x = npujax.add_rms_norm(attended, x, mlp_gain, epsilon=config.epsilon)
    if "experts" in layer:
        return x + experts(config, layer["experts"], normed)
    update = mlp(layer["mlp"], normed, config.is_gemma)
    return x + (norm(config, layer["update_norm"], update) if config.is_gemma else update)


def hidden(
    config: Config, params: Params, tokens: jax.Array, context: Context | None = None
) -> jax.Array:
    # A token's gradients are added up in the dtype of this lookup, and a bfloat16 sum would stall.
    table = params["embedding"]
    x = table.astype(jnp.float32)[tokens].astype(table.dtype)
    if config.pad_token is not None:  # As in PyTorch, its row is not trained by being looked up.
        x = jnp.where(tokens[..., None] == config.pad_token, jax.lax.stop_gradient(x), x)
    if config.is_gemma:
        x *= x.shape[-1] ** 0.5
    for index, layer in enumerate(params["layers"]):
        x = block(config.layers[index] if config.layers else config, layer, x, context)
    return norm(config, params["norm"], x)


def head(config: Config, params: Params, x: jax.Array) -> jax.Array:
    weight, cap = params.get("head", params["embedding"]), config.soft_cap
    scores = linear(weight if isinstance(weight, dict) else {"weight": weight}, x)
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def logits(config: Config, params: Params, tokens: jax.Array) -> jax.Array:
    """`[batch, length]` tokens to `[batch, length, vocabulary]` scores for each one's successor."""
    return head(config, params, hidden(config, params, tokens))


def loss(config: Config, params: Params, windows: jax.Array) -> jax.Array:
    """The mean loss, in nats, of predicting each token of the windows from those before it."""
    scores = logits(config, params, windows[:, :-1])
    return npujax.cross_entropy(scores, windows[:, 1:], reduction="mean")


def packed_loss(config: Config, params: Params, pack: Pack) -> jax.Array:
    """The mean loss of the pack's labels. The scores of the whole vocabulary are never stored."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        return npujax.packed_attention(query[0], key[0], value[0], pack.lengths, **options)

    (x,) = hidden(config, params, pack.tokens[None], Context(pack.positions, attend))
    weight = params["head" if "head" in params else "embedding"]
    return npujax.linear_cross_entropy(
        x, weight, pack.labels, logits_soft_cap=config.soft_cap, reduction="mean"
    )
