"""One model in training: its state, and the jitted steps that advance and measure it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import npujax
from common import checkpoints
from common.corpus import windows
from demo.data import CONTEXT
from demo.model import Config, Model
from npujax.nnx import Optimizer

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

    def settings(self, text: np.ndarray) -> checkpoints.Json:
        """What a checkpoint must have in common with a run that resumes from it."""
        fields = asdict(self)
        return {**fields.pop("model"), **fields, "text": checkpoints.digest(text)}


class Run:
    """Each batch is split over the first `devices` devices, and each has the whole state."""

    def __init__(self, recipe: Recipe, devices: int = 1) -> None:
        make, peak = OPTIMIZERS[recipe.optimizer]
        schedule = optax.warmup_cosine_decay_schedule(0, peak, recipe.steps // 20, recipe.steps)
        transform = make(schedule, compensated=recipe.compensated)
        mesh = Mesh(jax.devices()[:devices], ("data",))
        whole, self.split = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))

        def start() -> Any:
            model = Model(recipe.model, jax.random.key(recipe.seed))
            return *nnx.split(model), *nnx.split(Optimizer(model, transform, wrt=nnx.Param))

        self.graph, self.params, optimizer_graph, self.state = jax.jit(start, out_shardings=whole)()
        step = partial(_step, self.graph, optimizer_graph, mesh)
        self._step = jax.jit(step, donate_argnums=(0, 1), out_shardings=whole)
        self.recipe = recipe
        self.losses: list[float] = []  # One for each step taken.
        self.held_out_losses: dict[int, float] = {}

    def step(self, text: np.ndarray) -> None:
        # The batch follows from the step's number, so a resumed run needs no generator's state.
        rng = np.random.default_rng([self.recipe.seed, len(self.losses)])
        batch = windows(text, rng.integers(len(text) - CONTEXT, size=self.recipe.batch), CONTEXT)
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

    def saved(self) -> checkpoints.Saved:
        params, optimizer = map(nnx.to_pure_dict, (self.params, self.state["opt_state"]))
        history = {"losses": self.losses[:], "held_out_losses": [*self.held_out_losses.items()]}
        return checkpoints.Saved({"params": params, "optimizer": optimizer}, history)

    def resume(self, saved: checkpoints.Saved) -> None:
        params, optimizer = saved.arrays["params"], saved.arrays["optimizer"]
        nnx.replace_by_pure_dict(self.params, params)
        # Flax's optimizer counts the steps once more, and that is not stored.
        step = optimizer["count"].astype(np.uint32)
        nnx.replace_by_pure_dict(self.state, {"opt_state": optimizer, "step": step})
        self.losses = saved.history["losses"]
        self.held_out_losses = dict(saved.history["held_out_losses"])

    def _local_params(self) -> Any:
        return jax.tree.map(lambda p: p.addressable_data(0), self.params)


def _renormed(graph: Any, params: Any, text: jax.Array) -> Model:
    """A model of its own, with the embedding's rows for `text` held to their limit."""
    model = nnx.merge(graph, params, copy=True)
    model.renorm(text)
    return model


def _loss(model: Model, batch: jax.Array) -> jax.Array:
    """In bits per byte."""
    scores, _ = model(batch[:, :-1])
    return npujax.cross_entropy(scores, batch[:, 1:], reduction="mean") / np.log(2)


def _step(
    graph: Any, optimizer_graph: Any, mesh: Mesh, params: Any, state: Any, batch: jax.Array
) -> Any:
    # Automatic sharding would give the same numbers, but only `shard_map` keeps the CPU's kernels.
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def on_each_device(params: Any, state: Any, part: jax.Array) -> Any:
        def mean_loss(model: Model) -> jax.Array:
            return jax.lax.pmean(_loss(model, part), "data")

        model, optimizer = nnx.merge(graph, params), nnx.merge(optimizer_graph, state)
        loss, grads = nnx.value_and_grad(mean_loss)(model)
        optimizer.update(model, grads)
        return nnx.state(model), nnx.state(optimizer), loss

    params = nnx.state(_renormed(graph, params, batch[:, :-1]))
    return on_each_device(params, state, batch)


@partial(jax.jit, static_argnums=0)
def _evaluate(graph: Any, params: Any, batch: jax.Array) -> jax.Array:
    return _loss(_renormed(graph, params, batch[:, :-1]), batch)


@partial(jax.jit, static_argnums=0)
def _h_res(graph: Any, params: Any, batch: jax.Array) -> jax.Array:
    text = batch[:, :-1]
    _, h_res = _renormed(graph, params, text)(text)
    return h_res


@partial(jax.jit, static_argnums=0)
def _generate(graph: Any, params: Any, prompt: jax.Array, key: jax.Array) -> jax.Array:
    def extend(text: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores, _ = _renormed(graph, params, text)(text[None])
        byte = jax.random.categorical(key, scores[0, -1] / 0.7)
        return jnp.append(text[1:], byte), byte

    return jax.lax.scan(extend, prompt[-CONTEXT:], jax.random.split(key, 400))[1]
