"""One model in training: its state, and the jitted steps that advance and measure it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from byte_model import Config, Model
from corpus import CONTEXT, windows
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax

BATCH = 16

# BERT-Adam has no bias correction, so its first steps are several times its learning rate.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], float]] = {
    "adam": (npujax.optim.adam, 1e-2),
    "adamw": (npujax.optim.adamw, 1e-2),
    "bert_adam": (npujax.optim.bert_adam, 4e-3),
}


@dataclass(frozen=True)
class Recipe:
    """With the text, this decides every step."""

    model: Config
    steps: int
    seed: int = 0
    optimizer: str = "adamw"
    compensated: bool = False
    batch: int = BATCH


class Run:
    """Each batch is split over the first `devices` devices, and each has the whole state."""

    def __init__(self, recipe: Recipe, devices: int = 1) -> None:
        make, peak = OPTIMIZERS[recipe.optimizer]
        schedule = optax.warmup_cosine_decay_schedule(0, peak, recipe.steps // 20, recipe.steps)
        optimizer = make(schedule, compensated=recipe.compensated)
        mesh = Mesh(jax.devices()[:devices], ("data",))
        whole, self.split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))

        def start() -> Any:
            graph, params = nnx.split(Model(recipe.model, jax.random.key(recipe.seed)))
            return graph, params, optimizer.init(params)

        self.graph, self.params, self.state = jax.jit(start, out_shardings=whole)()
        step = partial(_step, self.graph, optimizer)
        self._step = jax.jit(step, donate_argnums=(0, 1), out_shardings=whole)
        self.recipe = recipe
        self.losses: list[float] = []  # One for each step taken.
        self.held_out_losses: dict[int, float] = {}

    def step(self, text: np.ndarray) -> None:
        # The batch follows from the step's number, so a resumed run needs no generator's state.
        rng = np.random.default_rng([self.recipe.seed, len(self.losses)])
        batch = windows(text, rng.integers(len(text) - CONTEXT, size=self.recipe.batch))
        shared_out = jax.make_array_from_callback(batch.shape, self.split, batch.__getitem__)
        self.params, self.state, loss = self._step(self.params, self.state, shared_out)
        self.losses.append(float(loss))

    def evaluate(self, held_out: np.ndarray) -> float:
        """The loss in bits per byte, which is also recorded."""
        loss = float(_evaluate(self.graph, self._local_params(), held_out))
        self.held_out_losses[len(self.losses)] = loss
        return loss

    def h_res(self, batch: np.ndarray) -> np.ndarray:
        """`[sublayers, batch, time, n, n]`."""
        return np.asarray(_h_res(self.graph, self._local_params(), batch))

    def generate(self, prompt: np.ndarray) -> np.ndarray:
        key = jax.random.key(self.recipe.seed)
        return np.asarray(_generate(self.graph, self._local_params(), prompt, key))

    def _local_params(self) -> Any:
        return jax.tree.map(lambda p: p.addressable_data(0), self.params)


def _model(graph: Any, params: Any) -> Model:
    """A model of its own, since a call rescales rows of the embedding table."""
    return nnx.merge(graph, params, copy=True)


def _loss(graph: Any, params: Any, batch: jax.Array) -> tuple[jax.Array, Any]:
    """Bits per byte, and the parameters as the call left them."""
    model = _model(graph, params)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1])[0], batch[:, 1:])
    return losses.mean() / np.log(2), nnx.state(model)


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
