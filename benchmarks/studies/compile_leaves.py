"""Tracing and compiling one optimizer step over 1000 leaves of 50 shapes, once."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import npujax
from benchmarks.case import count
from benchmarks.cases import optax_step, our_step
from benchmarks.measure import Rows, median_ratio, study_row


def study(scale: float, rounds: int) -> Rows:
    shapes = [(8, 1 + i % 50) for i in range(count(scale, 1000, 1000))]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]

    def seconds(step: Callable[..., Any], optimizer: Any) -> list[float]:
        carry = params, jax.eval_shape(optimizer.init, params)
        start = time.perf_counter()
        jax.jit(partial(step, optimizer), donate_argnums=0).lower(carry, params).compile()
        return [time.perf_counter() - start]

    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    rows = []
    for name, peer in {"adamw": optax.adamw(0.1), "bert_adam": clipped}.items():
        ours = getattr(npujax.optim, name)(0.1)
        times = {"npujax": seconds(our_step, ours), "optax": seconds(optax_step, peer)}
        rows.append(study_row(f"compile_leaves/{name}", times, median_ratio(*times.values())))
    return rows
