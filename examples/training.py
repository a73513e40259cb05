"""One model in training: its state, and the jitted steps that advance and measure it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from byte_model import Config, Model
from corpus import CONTEXT, windows
from flax import nnx

import npujax

BATCH = 16

# BERT-Adam has no bias correction, so its first steps are several times its learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], float]] = {
    "adam": (npujax.optim.adam, 1e-2),
    "adamw": (npujax.optim.adamw, 1e-2),
    "bert_adam": (npujax.optim.bert_adam, 4e-3),
}


class Run:
    def __init__(
        self,
        config: Config,
        steps: int,
        seed: int = 0,
        optimizer: str = "adamw",
        batch: int = BATCH,
    ) -> None:
        make, peak = OPTIMIZERS[optimizer]
        self.optimizer = make(optax.warmup_cosine_decay_schedule(0, peak, steps // 20, steps))
        self.graph, self.params = nnx.split(_new_model(config, jax.random.key(seed)))
        self.state = jax.jit(self.optimizer.init)(self.params)
        self.seed, self.batch = seed, batch
        self.losses: list[float] = []  # One for each step taken.

    def step(self, text: np.ndarray) -> None:
        rng = np.random.default_rng([self.seed, len(self.losses)])
        batch = windows(text, rng.integers(len(text) - CONTEXT, size=self.batch))
        self.params, self.state, loss = _step(
            self.graph, self.optimizer, self.params, self.state, batch
        )
        self.losses.append(float(loss))

    def bits_per_byte(self, batch: np.ndarray) -> float:
        return float(_evaluate(self.graph, self.params, batch))

    def h_res(self, batch: np.ndarray) -> np.ndarray:
        """`[sublayers, batch, time, n, n]`."""
        return np.asarray(_h_res(self.graph, self.params, batch))

    def generate(self, prompt: np.ndarray) -> np.ndarray:
        return np.asarray(_generate(self.graph, self.params, prompt, jax.random.key(self.seed)))


@partial(jax.jit, static_argnums=0)
def _new_model(config: Config, key: jax.Array) -> Model:
    return Model(config, key)


def _model(graph: Any, params: Any) -> Model:
    """A model of its own, since a call rescales rows of the embedding table."""
    return nnx.merge(graph, params, copy=True)


def _loss(graph: Any, params: Any, batch: jax.Array) -> tuple[jax.Array, Any]:
    """Bits per byte, and the parameters as the call left them."""
    model = _model(graph, params)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1])[0], batch[:, 1:])
    return losses.mean() / np.log(2), nnx.state(model)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def _step(graph: Any, optimizer: Any, params: Any, state: Any, batch: jax.Array) -> Any:
    (loss, params), grads = jax.value_and_grad(_loss, 1, has_aux=True)(graph, params, batch)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


@partial(jax.jit, static_argnums=0)
def _evaluate(graph: Any, params: Any, batch: jax.Array) -> jax.Array:
    return _loss(graph, params, batch)[0]


@partial(jax.jit, static_argnums=0)
def _h_res(graph: Any, params: Any, batch: jax.Array) -> jax.Array:
    return _model(graph, params)(batch[:, :-1])[1]


@partial(jax.jit, static_argnums=0)
def _generate(graph: Any, params: Any, prompt: jax.Array, key: jax.Array) -> jax.Array:
    def extend(text: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = _model(graph, params)(text[None])[0][0, -1]
        byte = jax.random.categorical(key, scores / 0.7)
        return jnp.append(text[1:], byte), byte

    return jax.lax.scan(extend, prompt[-CONTEXT:], jax.random.split(key, 400))[1]
