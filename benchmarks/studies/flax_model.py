"""A training step of a Flax transformer, before and after its layers are swapped for npujax's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import npujax.nnx
from benchmarks.case import Jitted, count
from benchmarks.measure import Rows, check_agreement, median_ratio, study_row, take_turns

WIDTH, HEADS, LAYERS, VOCABULARY = 256, 4, 4, 1024


class Block(nnx.Module):
    def __init__(self, layers: Any, dtype: str, rngs: nnx.Rngs) -> None:
        """`layers` is the module that has `RMSNorm` and `dot_product_attention`."""
        options: Any = {"dtype": dtype, "rngs": rngs}
        self.attention_norm = layers.RMSNorm(WIDTH, **options)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, attention_fn=layers.dot_product_attention, decode=False, **options
        )
        self.mlp_norm = layers.RMSNorm(WIDTH, **options)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **options)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **options)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, layers: Any, dtype: str) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List(Block(layers, dtype, rngs) for _ in range(LAYERS))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = self.embed(tokens), nnx.make_causal_mask(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.embed.attend(x).astype(jnp.float32)


def _step(layers: Any, dtype: str, windows: jax.Array) -> Jitted:
    graph, params = nnx.split(Transformer(layers, dtype))
    optimizer = optax.adamw(1e-4)

    def loss(params: Any, windows: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, params)(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    def step(carry: Any, windows: jax.Array) -> Any:
        _, params, state = carry
        value, grads = jax.value_and_grad(loss)(params, windows)
        updates, state = optimizer.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return Jitted(step, (jnp.float32(0), params, optimizer.init(params)), windows, donate=True)


def _row_of(dtype: str, scale: float, rounds: int) -> dict[str, Any]:
    shape = 2, 1 + count(scale, 1024, 4096)
    windows = jnp.asarray(np.random.default_rng(0).integers(VOCABULARY, size=shape))
    runs: Any = {"npujax": _step(npujax.nnx, dtype, windows), "flax": _step(nnx, dtype, windows)}
    for _ in range(2):  # The second loss shows the gradients too.
        check_agreement(runs, 1e-3 if dtype == "float32" else 2e-2)
    seconds = take_turns(runs, rounds)
    return study_row(f"flax_model/{dtype}", seconds, median_ratio(*seconds.values()))


def study(scale: float, rounds: int) -> Rows:
    return [_row_of(dtype, scale, rounds) for dtype in ("float32", "bfloat16")]
