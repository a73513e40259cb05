"""A small byte-level transformer, with a plain residual or with hyper-connections."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import npujax
from npujax.nnx import Embed, HyperConnection, HyperHead, Linear, expand_streams

BYTES, STREAMS, HEAD_WIDTH = 256, 4, 32
MAX_EMBEDDING_NORM = 4


@dataclass(frozen=True)
class Config:
    residual: str = "mhc"
    dtype: str = "float32"  # Of the activations.
    param_dtype: str = "float32"  # Of the embedding and the linear layers.
    depth: int = 2  # Blocks, each of an attention and an MLP sublayer.
    width: int = 64

    @property
    def dtypes(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "param_dtype": self.param_dtype}


def normalize(h: jax.Array) -> jax.Array:
    """With no gain to learn."""
    return npujax.rms_norm(h, np.ones(h.shape[-1], np.float32))


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.inputs = Linear(config.width, 3 * config.width, **config.dtypes, rngs=rngs)
        self.output = Linear(config.width, config.width, **config.dtypes, rngs=rngs)

    def __call__(self, h: jax.Array) -> jax.Array:
        batch, time, width = h.shape
        heads = self.inputs(normalize(h)).reshape(batch, time, 3, -1, min(width, HEAD_WIDTH))
        query, key, value = jnp.unstack(heads, axis=2)
        # Each head's scores fall with distance at its own rate, which is all it knows of position.
        distance = np.arange(time)[:, None] - np.arange(time)
        rates = np.geomspace(1, 1 / 8, query.shape[2])[:, None, None]
        bias = (-rates * distance).astype(np.float32)
        attended = npujax.attention(query, key, value, bias, is_causal=True)
        return self.output(attended.reshape(h.shape))


class Mlp(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.up = Linear(config.width, 4 * config.width, **config.dtypes, rngs=rngs)
        self.down = Linear(4 * config.width, config.width, **config.dtypes, rngs=rngs)

    def __call__(self, h: jax.Array) -> jax.Array:
        return self.down(jax.nn.relu(self.up(normalize(h))))


class Plain(nnx.Module):
    def __init__(self, sublayer: Any, features: int, rngs: nnx.Rngs) -> None:
        self.sublayer = sublayer

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.sublayer(x)

    def h_res(self, x: jax.Array) -> jax.Array:
        return jnp.ones((*x.shape[:-1], 1, 1))


class Constrained(HyperConnection):
    def h_res(self, x: jax.Array) -> jax.Array:
        logits: Any = npujax.mhc_pre(x, self.phi[...], self.alpha[...], self.bias[...])[2]
        return npujax.mhc_sinkhorn(logits, num_iters=self.num_iters)


class Unconstrained(HyperConnection):
    """Mixes the streams by the logits themselves, which start as the identity."""

    def __init__(self, sublayer: Any, features: int, rngs: nnx.Rngs) -> None:
        super().__init__(sublayer, features, num_streams=STREAMS, rngs=rngs)
        self.bias[...] = self.bias[...].at[2 * STREAMS :].set(jnp.eye(STREAMS).ravel())

    def __call__(self, x: Any, /) -> jax.Array:
        h_in, h_post, h_res = npujax.mhc_pre(x, self.phi[...], self.alpha[...], self.bias[...])
        return npujax.mhc_post(x, h_res, self.sublayer(h_in), h_post)

    def h_res(self, x: jax.Array) -> Any:
        return npujax.mhc_pre(x, self.phi[...], self.alpha[...], self.bias[...])[2]


RESIDUALS: dict[str, Any] = {"plain": Plain, "hc": Unconstrained, "mhc": Constrained}


class Model(nnx.Module):
    def __init__(self, config: Config, key: jax.Array, connect: Any = None) -> None:
        """`connect` is a class of your own in place of the one in `RESIDUALS`."""
        connect = connect or RESIDUALS[config.residual]
        # Routing draws from a stream of its own, so that one seed gives every residual the same
        # sublayers.
        rngs, routing = map(nnx.Rngs, jax.random.split(key))

        @nnx.vmap
        def block(rngs: nnx.Rngs, routing: nnx.Rngs) -> nnx.List:
            sublayers = Attention(config, rngs), Mlp(config, rngs)
            return nnx.List([connect(f, config.width, rngs=routing) for f in sublayers])

        self.depth = config.depth
        self.embed = Embed(BYTES, config.width, **config.dtypes, rngs=rngs)
        # Stacked along a first axis and scanned, so that compile time does not grow with depth.
        self.blocks = block(rngs.split(config.depth), routing.split(config.depth))
        plain = config.residual == "plain"
        self.collapse = nnx.data(None if plain else HyperHead(config.width, rngs=routing))
        self.output = Linear(config.width, BYTES, **config.dtypes, rngs=rngs)

    def renorm(self, text: jax.Array) -> None:
        """What `Embed(max_norm=...)` does at each call, apart so that it can precede `shard_map`.

        Inside, each device would rescale only the rows that its part of the batch names.
        """
        table = self.embed.weight
        table[...] = npujax.embedding_renorm(table[...], text, MAX_EMBEDDING_NORM)

    def __call__(self, text: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For `[batch, time]` bytes, scores for the byte after each, and each sublayer's `h_res`.

        Under `jit` the second costs nothing unless it is used.
        """

        # XLA copies what a loop carries and saves, so a shallow model is spared the loop.
        @nnx.scan(unroll=self.depth <= 2)
        def through(x: jax.Array, block: nnx.List) -> tuple[jax.Array, jax.Array]:
            maps = []
            for connection in block:
                maps.append(connection.h_res(x))
                x = connection(x)
            return x, jnp.stack(maps)

        x = self.embed(text) * self.embed.features**0.5
        x, maps = through(x if self.collapse is None else expand_streams(x, STREAMS), self.blocks)
        x = x if self.collapse is None else self.collapse(x)
        return self.output(normalize(x)).astype(jnp.float32), jax.lax.collapse(maps, 0, 2)
