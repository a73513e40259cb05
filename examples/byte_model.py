"""A small byte-level language model made of npujax's operators.

The residual is four streams. Each layer reads a blend of them, looks back over a few positions
with an MLP, and writes to the streams through `mhc_post`, with coefficients chosen for each byte.
"""

from typing import Any

import jax
import jax.numpy as jnp

import npujax

BYTES, WIDTH, HIDDEN, STREAMS, TAPS = 256, 64, 256, 4, 4
STRIDES = (1, 2, 4)  # One for each layer: the distance between the positions it looks at.

Params = dict[str, Any]


def init(key: jax.Array) -> Params:
    keys = iter(jax.random.split(key, 2 + 3 * len(STRIDES)))

    def dense(inputs: int, outputs: int, gain: float = 1.0) -> Params:
        weight = jax.random.normal(next(keys), (outputs, inputs)) * gain / inputs**0.5
        return {"weight": weight, "bias": jnp.zeros(outputs)}

    def layer() -> Params:
        return {
            "read": jnp.zeros(STREAMS),
            "up": dense(TAPS * WIDTH, HIDDEN),
            "down": dense(HIDDEN, WIDTH, gain=0.2),
            "route": dense(WIDTH, (STREAMS + 1) * STREAMS, gain=0.1),
        }

    return {
        "embedding": jax.random.normal(next(keys), (BYTES, WIDTH)) / 2,
        "layers": [layer() for _ in STRIDES],
        "head": dense(WIDTH, BYTES, gain=0.1),
    }


def logits(params: Params, text: jax.Array) -> jax.Array:
    """`[batch, time]` bytes to `[batch, time, 256]` scores for the byte that follows each."""
    x = jnp.repeat(params["embedding"][text][:, :, None], STREAMS, axis=2)
    for layer, stride in zip(params["layers"], STRIDES, strict=True):
        h = _normalize((jax.nn.softmax(layer["read"])[:, None] * x).sum(axis=2))
        past = jnp.concatenate([_delay(h, tap * stride) for tap in range(TAPS)], axis=-1)
        h_out = npujax.linear(jax.nn.relu(npujax.linear(past, **layer["up"])), **layer["down"])

        route = npujax.linear(h, **layer["route"]).reshape(*text.shape, STREAMS + 1, STREAMS)
        # Each new stream is a weighted mean of the old ones, and starts as mostly itself.
        h_res = jax.nn.softmax(route[:, :, :-1] + 3 * jnp.eye(STREAMS), axis=-2)
        h_post = 2 * jax.nn.sigmoid(route[:, :, -1])
        x = npujax.mhc_post(x, h_res, h_out, h_post)
    return npujax.linear(_normalize(x.mean(axis=2)), **params["head"])


def _normalize(h: jax.Array) -> jax.Array:
    return h * jax.lax.rsqrt(jnp.mean(h * h, axis=-1, keepdims=True) + 1e-6)


def _delay(h: jax.Array, steps: int) -> jax.Array:
    return jnp.pad(h, ((0, 0), (steps, 0), (0, 0)))[:, : h.shape[1]]
