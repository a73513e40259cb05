"""`linear_cross_entropy` and its gradients, over `linear` followed by `cross_entropy`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import npujax
from benchmarks.case import Jitted, count, normal
from benchmarks.measure import Rows, check_agreement, median_ratio, study_row, take_turns


def study(scale: float, rounds: int) -> Rows:
    tokens, classes = count(scale, 4096, 16384), 1 + count(scale, 151_935, 151_935)
    x, weight = normal((tokens, 1024), "bfloat16"), normal((classes, 1024), "bfloat16") / 32
    labels = jnp.arange(tokens) * 37 % classes

    def in_two_steps(
        x: jax.Array, weight: jax.Array, labels: jax.Array, reduction: str
    ) -> jax.Array:
        return npujax.cross_entropy(npujax.linear(x, weight), labels, reduction=reduction)

    losses: dict[str, Any] = {"fused": npujax.linear_cross_entropy, "two_steps": in_two_steps}
    runs: dict[str, Any] = {
        name: Jitted(jax.value_and_grad(partial(f, reduction="mean"), (0, 1)), x, weight, labels)
        for name, f in losses.items()
    }
    check_agreement(runs, 2e-2)
    seconds = take_turns(runs, max(1, rounds // 5))  # On two cores a call takes half a minute.
    row = study_row("fused_loss/bfloat16", seconds, median_ratio(*seconds.values()))
    memory = {name: run.f.memory_analysis().temp_size_in_bytes for name, run in runs.items()}
    return [row | {"temporary_bytes": memory}]
