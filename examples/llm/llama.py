"""Llama, Mistral, Qwen and Gemma 3, as plain functions of npujax's operators."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import npujax


class AttentionConfig(NamedTuple):
    frequencies: tuple[float, ...]  # Of the rotary embedding, in radians for each position.
    scale: float  # Of the logits.
    window: int | None = None  # How many earlier tokens a token sees. None means all.


class Config(NamedTuple):
    """What the weights' shapes do not say."""

    attentions: tuple[AttentionConfig, ...]  # One for each layer.
    key_heads: int
    head_dim: int
    epsilon: float
    pad_token: int | None = None
    experts_per_token: int = 0
    normalizes_router: bool = False
    is_gemma: bool = False
    soft_cap: float | None = None  # Of the final logits.


class Adapter(NamedTuple):
    """LoRA's two thin matrices, with which a weight acts as `weight + b @ a`."""

    a: jax.Array
    b: jax.Array


class Linear(NamedTuple):
    weight: Any  # `[out, in]`: an array, or a `npujax.QuantizedWeight`.
    bias: jax.Array | None = None
    adapters: tuple[Adapter, ...] = ()  # One for each of the layers that this one joins.


class Attention(NamedTuple):
    query: Linear  # Where the next two are None, it holds all three.
    key: Linear | None
    value: Linear | None
    output: Linear
    query_norm: jax.Array | None = None
    key_norm: jax.Array | None = None


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear


class Experts(NamedTuple):
    router: jax.Array
    gate_up: Any  # Both are `[experts, in, out]`, and may be quantized.
    down: Any


class Layer(NamedTuple):
    attention_norm: jax.Array
    attention: Attention
    mlp_norm: jax.Array
    mlp: Mlp | Experts
    attended_norm: jax.Array | None = None  # Gemma also normalizes what each half adds.
    update_norm: jax.Array | None = None


class Weights(NamedTuple):
    embedding: jax.Array
    layers: list[Layer]
    norm: jax.Array
    head: Linear | None = None  # None means that it is the embedding.

    def output_layer(self) -> Linear:
        return self.head or Linear(self.embedding)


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


def linear(layer: Linear, x: jax.Array) -> jax.Array:
    y = npujax.linear(x, layer.weight, layer.bias)
    if layer.adapters:
        updates = [npujax.linear(npujax.linear(x, a), b) for a, b in layer.adapters]
        y += jnp.concatenate(updates, -1)
    return y


def gain(config: Config, weight: jax.Array) -> jax.Array:
    """Gemma stores a norm's weight as its difference from 1."""
    return 1 + weight.astype(jnp.float32) if config.is_gemma else weight


def norm(config: Config, weight: jax.Array | None, x: jax.Array) -> jax.Array:
    """`x` itself, where the model has no such norm."""
    if weight is None:
        return x
    return npujax.rms_norm(x, gain(config, weight), epsilon=config.epsilon)


def rotation(frequencies: tuple[float, ...], positions: Any) -> tuple[Any, Any]:
    """The rotary embedding's cosines and sines. Those of NumPy's positions are constants."""
    xp = np if isinstance(positions, np.ndarray) else jnp
    both_halves = np.tile(frequencies, 2)
    angles = xp.outer(positions.astype(np.float32), both_halves)[None, :, None, :]
    return xp.cos(angles).astype(np.float32), xp.sin(angles).astype(np.float32)


def attention(
    config: Config, own: AttentionConfig, layer: Attention, x: jax.Array, context: Context | None
) -> jax.Array:
    batch, length, _ = x.shape
    in_heads = batch, length, -1, config.head_dim
    if layer.key and layer.value:
        apart = layer.query, layer.key, layer.value
        query, key, value = (linear(part, x).reshape(in_heads) for part in apart)
    else:
        heads = linear(layer.query, x).reshape(in_heads)
        first_value = heads.shape[2] - config.key_heads
        query, key, value = jnp.split(heads, [first_value - config.key_heads, first_value], 2)
    query, key = norm(config, layer.query_norm, query), norm(config, layer.key_norm, key)
    cos, sin = rotation(own.frequencies, context.positions if context else np.arange(length))
    query, key = npujax.rotary_mul(query, cos, sin), npujax.rotary_mul(key, cos, sin)
    attend = context.attend if context else npujax.attention
    out = attend(query, key, value, is_causal=True, scale=own.scale, local_window_size=own.window)
    return linear(layer.output, out.reshape(batch, length, -1))


def mlp(config: Config, layer: Mlp, x: jax.Array) -> jax.Array:
    gate_up = linear(layer.gate_up, x)
    gated = npujax.geglu(gate_up, activate_left=True) if config.is_gemma else npujax.swiglu(gate_up)
    return linear(layer.down, gated)


def experts(config: Config, layer: Experts, x: jax.Array) -> jax.Array:
    tokens = x.reshape(-1, x.shape[-1])
    scores = npujax.linear(tokens, layer.router).astype(jnp.float32)
    count, normalize = config.experts_per_token, config.normalizes_router
    shares, chosen = npujax.moe_gate(scores, count, normalize=normalize)
    copies, positions, sizes = npujax.moe_permute(tokens, chosen, len(layer.router))
    hidden = npujax.swiglu(npujax.grouped_matmul(copies, layer.gate_up, sizes))
    copies = npujax.grouped_matmul(hidden, layer.down, sizes)
    return npujax.moe_unpermute(copies, positions, shares).reshape(x.shape)


def block(
    config: Config, own: AttentionConfig, layer: Layer, x: jax.Array, context: Context | None
) -> jax.Array:
    normed = norm(config, layer.attention_norm, x)
    attended = attention(config, own, layer.attention, normed, context)
    attended = norm(config, layer.attended_norm, attended)
    mlp_gain = gain(config, layer.mlp_norm)
    normed, x = npujax.add_rms_norm(attended, x, mlp_gain, epsilon=config.epsilon)
    if isinstance(layer.mlp, Experts):
        return x + experts(config, layer.mlp, normed)
    return x + norm(config, layer.update_norm, mlp(config, layer.mlp, normed))


def hidden(
    config: Config, weights: Weights, tokens: jax.Array, context: Context | None = None
) -> jax.Array:
    # A token's gradients are added up in the dtype of this lookup, and a bfloat16 sum would stall.
    x = weights.embedding.astype(jnp.float32)[tokens].astype(weights.embedding.dtype)
    if config.pad_token is not None:  # As in PyTorch, its row is not trained by being looked up.
        x = jnp.where(tokens[..., None] == config.pad_token, jax.lax.stop_gradient(x), x)
    if config.is_gemma:
        x *= x.shape[-1] ** 0.5
    for own, layer in zip(config.attentions, weights.layers, strict=True):
        x = block(config, own, layer, x, context)
    return norm(config, weights.norm, x)


def head(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    scores, cap = linear(weights.output_layer(), x), config.soft_cap
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def logits(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    """`[batch, length]` tokens to `[batch, length, vocabulary]` scores for each one's successor."""
    return head(config, weights, hidden(config, weights, tokens))


def loss(config: Config, weights: Weights, windows: jax.Array) -> jax.Array:
    """The mean loss, in nats, of predicting each token of the windows from those before it."""
    scores = logits(config, weights, windows[:, :-1])
    return npujax.cross_entropy(scores, windows[:, 1:], reduction="mean")


def packed_loss(config: Config, weights: Weights, pack: Pack) -> jax.Array:
    """The mean loss of the pack's labels. The scores of the whole vocabulary are never stored."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        return npujax.packed_attention(query[0], key[0], value[0], pack.lengths, **options)

    (x,) = hidden(config, weights, pack.tokens[None], Context(pack.positions, attend))
    weight = weights.output_layer().weight
    return npujax.linear_cross_entropy(
        x, weight, pack.labels, logits_soft_cap=config.soft_cap, reduction="mean"
    )


def map_linears(f: Callable[..., Linear], tree: Any, *others: Any) -> Any:
    """`jax.tree.map` for the linear layers, which leaves the other weights as they are."""

    def is_linear(node: Any) -> bool:
        return isinstance(node, Linear)

    def mapped(node: Any, *other_nodes: Any) -> Any:
        return f(node, *other_nodes) if is_linear(node) else node

    return jax.tree.map(mapped, tree, *others, is_leaf=is_linear)


def quantized(part: Any, bits: int) -> Any:
    """The linear layers and the experts in a part of the weights get so many bits."""

    def of_node(node: Any) -> Any:
        if isinstance(node, Linear):
            return node._replace(weight=npujax.quantize_weight(node.weight, bits))
        if isinstance(node, Experts):
            gate_up = npujax.quantize_weight(node.gate_up, bits, input_axis=-2)
            down = npujax.quantize_weight(node.down, bits, input_axis=-2)
            return Experts(node.router, gate_up, down)
        return node

    return jax.tree.map(of_node, part, is_leaf=lambda node: isinstance(node, Linear | Experts))


def for_generation(weights: Weights, bits: int | None = None) -> Weights:
    """One product gives query, key and value, and with `bits` the output layer is quantized."""

    def joined(layer: Layer) -> Layer:
        own = layer.attention
        apart = own.query, own.key, own.value
        all_three = jax.tree.map(lambda *parts: jnp.concatenate(parts), *apart)
        return layer._replace(attention=own._replace(query=all_three, key=None, value=None))

    head = weights.head if bits is None else quantized(weights.output_layer(), bits)
    return weights._replace(layers=list(map(joined, weights.layers)), head=head)
