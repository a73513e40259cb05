"""The weights in training, and the jitted steps that advance and measure them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import npujax
from common.checkpoints import Checkpoints, Saved
from llm import llama, lora
from llm.llama import Config, Pack, Weights
from llm.tuning.data import Batch

Trained = Weights | lora.Adapters
# From what is trained to the model's weights. It is a tree of the frozen ones, so that `jit` takes
# those as arguments and does not build them into the program.
Assemble = jax.tree_util.Partial
WHOLE_MODEL = Assemble(lambda weights: weights)


def on_top_of(layout: Weights, frozen: Weights, settings: lora.Settings) -> Assemble:
    return Assemble(partial(lora.attached, layout, settings.scale), frozen)


def batch_loss(config: Config, trained: Trained, batch: Any, assemble: Assemble) -> jax.Array:
    loss = llama.packed_loss if isinstance(batch, Pack) else llama.loss
    return loss(config, assemble(trained), batch)


def training_step(config: Config, optimizer: Any) -> Callable[..., Any]:
    """From `(trained, state)`, which it uses up, and a batch, to the next pair and the loss."""

    @partial(jax.jit, donate_argnums=0)
    def step(carry: Any, batch: Batch, assemble: Assemble = WHOLE_MODEL) -> Any:
        trained, state = carry
        loss, grads = jax.value_and_grad(batch_loss, 1)(config, trained, batch, assemble)
        return optimizer.step(grads, state, trained), loss

    return step


_jitted_loss = jax.jit(batch_loss, static_argnums=0)


class Trainer:
    """It takes over the memory of `trained`."""

    def __init__(
        self, config: Config, trained: Trained, assemble: Assemble, steps: int, lr: float
    ) -> None:
        schedule = optax.warmup_cosine_decay_schedule(lr / 10, lr, steps // 10, steps + 1)
        # Small updates would be lost in rounding to bfloat16.
        is_narrow = jax.tree.leaves(trained)[0].dtype == jnp.bfloat16
        self._optimizer = npujax.optim.adamw(schedule, compensated=is_narrow)
        self._step = training_step(config, self._optimizer)
        self.config, self.assemble, self.steps = config, assemble, steps
        self.trained: Any = trained
        self.state: Any = None  # The optimizer's, which `begin` or `resume` gives it.
        self.losses: list[float] = []  # One for each step taken.
        self.loss_before = self.loss_after = math.nan  # On what is held out.

    def begin(self, held_out: list[Batch]) -> None:
        self.loss_before = self.mean_loss(held_out)
        self.state = self._optimizer.init(self.trained)

    def step(self, batch: Batch) -> None:
        carry = self.trained, self.state
        (self.trained, self.state), loss = self._step(carry, batch, self.assemble)
        self.losses.append(float(loss))

    def mean_loss(self, batches: list[Batch]) -> float:
        """Over all the tokens that count."""
        losses, counts = [], []
        for batch in tqdm(batches, desc="measuring", leave=False):
            losses.append(float(_jitted_loss(self.config, self.trained, batch, self.assemble)))
            counts.append(np.sum(batch.labels >= 0) if isinstance(batch, Pack) else batch.size)
        return float(np.average(losses, weights=counts))

    def save(self, checkpoints: Checkpoints) -> None:
        history = {"losses": self.losses, "loss_before": self.loss_before}
        checkpoints.save(len(self.losses), Saved(_arrays(self.trained, self.state), history))
        checkpoints.wait()  # A step beside the save would need a second copy of everything.

    def resume(self, checkpoints: Checkpoints) -> None:
        sharding = jax.tree.leaves(self.trained)[0].sharding
        shapes = jax.eval_shape(lambda t: _arrays(t, self._optimizer.init(t)), self.trained)
        like = jax.tree.map(lambda shape: shape.update(sharding=sharding), shapes)
        self.trained = None  # To make room.
        arrays, history = checkpoints.restore(like)
        self.trained, self.state = arrays["params"], arrays["optimizer"]
        self.losses, self.loss_before = history["losses"], history["loss_before"]


def _arrays(trained: Trained, state: Any) -> dict[str, Any]:
    return {"params": trained, "optimizer": state}
