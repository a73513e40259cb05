"""Costs that one large call does not show. Each study gives rows of named times, in seconds."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import byte_model
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import npujax
from benchmarks import plain_mhc
from benchmarks.case import Jitted, Run, count
from benchmarks.cases import optimizer_step
from benchmarks.measure import check_agreement, median_ratio, take_turns

Rows = list[dict[str, Any]]


class _PlainJax(byte_model.Constrained):
    def __call__(self, x: Any, /) -> jax.Array:
        h_in, h_post, logits = plain_mhc.mhc_pre(x, self.phi[...], self.alpha[...], self.bias[...])
        return plain_mhc.mhc_post(x, plain_mhc.mhc_sinkhorn(logits), self.sublayer(h_in), h_post)


def transformer(scale: float, rounds: int) -> Rows:
    """The example's training step at width 1024. The ratio is of the overheads over `plain`."""
    byte_model.RESIDUALS["jax"] = _PlainJax
    width = 32 * count(scale, 32, 32)
    text = jax.random.randint(jax.random.key(0), (count(1, 16, 128), 65), 0, 256)
    optimizer = npujax.optim.adamw(1e-4)

    def build(residual: str, dtype: str) -> Run:
        model = byte_model.Model(byte_model.Config(residual, dtype, width=width), jax.random.key(0))
        graph, params = nnx.split(model)

        def loss(params: Any, text: jax.Array) -> jax.Array:
            scores = nnx.merge(graph, params, copy=True)(text[:, :-1])[0]
            return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()

        def step(carry: Any, text: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(carry[1], text)
            return value, *optimizer_step(optimizer, carry[1:], grads)

        return Jitted(step, (jnp.float32(0), params, optimizer.init(params)), text, donate=True)

    rows = []
    for dtype in ("float32", "bfloat16"):
        runs = {"npujax": build("mhc", dtype), "jax": build("jax", dtype)}
        check_agreement(runs, 1e-3)
        seconds = take_turns({**runs, "plain": build("plain", dtype)}, 2 * rounds)
        overhead = {name: median_ratio(seconds[name], seconds["plain"]) - 1 for name in runs}
        row = _row(f"transformer/{dtype}", seconds, overhead["npujax"] / overhead["jax"])
        rows.append({**row, "overhead": overhead})
    return rows


def small_calls(scale: float, rounds: int) -> Rows:
    """Tiny arrays outside `jit`, beside the same call under `jax.jit`, which checks nothing."""
    powers = {"lr": 0.1, "beta1_power": 0.5, "beta2_power": 0.5}
    calls: list[tuple[Any, list[Any], dict[str, Any]]] = [
        (npujax.apply_adam, [8] * 4, powers),
        (npujax.apply_adam_w, [8] * 4, powers),
        (npujax.bert_apply_adam, [8] * 4, {"lr": 0.1}),
        (npujax.embedding_renorm, [(4, 8)], {"indices": jnp.arange(2), "max_norm": 1.0}),
        (npujax.linear, [(2, 8), (4, 8), 4], {}),
        (npujax.mhc_pre, [(2, 4, 8), (24, 32), 3, 24], {}),
        (npujax.mhc_sinkhorn, [(2, 4, 4)], {}),
        (npujax.mhc_post, [(2, 4, 8), (2, 4, 4), (2, 8), (2, 4)], {}),
        (npujax.mhc_head, [(2, 4, 8), (4, 32), 1, 4], {}),
    ]
    rows = []
    for f, shapes, options in calls:
        arrays = [*map(jnp.ones, shapes)]
        runs: dict[str, Run] = {
            "npujax": partial(f, *arrays, **options),
            "jit": partial(jax.jit(f), *arrays, **options),
        }
        seconds = take_turns(runs, 2 * rounds, calls=200)
        rows.append(_row(f"small_calls/{f.__name__}", seconds, median_ratio(*seconds.values())))
    return rows


def compile_leaves(scale: float, rounds: int) -> Rows:
    """Tracing and compiling one optimizer step over 1000 leaves of 50 shapes, once."""
    shapes = [(8, 1 + i % 50) for i in range(count(scale, 1000, 1000))]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]

    def seconds(optimizer: Any) -> list[float]:
        carry = params, jax.eval_shape(optimizer.init, params)
        start = time.perf_counter()
        jax.jit(partial(optimizer_step, optimizer), donate_argnums=0).lower(carry, params).compile()
        return [time.perf_counter() - start]

    clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))
    rows = []
    for name, peer in {"adamw": optax.adamw(0.1), "bert_adam": clipped}.items():
        times = {"npujax": seconds(getattr(npujax.optim, name)(0.1)), "optax": seconds(peer)}
        rows.append(_row(f"compile_leaves/{name}", times, median_ratio(*times.values())))
    return rows


def _row(name: str, seconds: dict[str, list[float]], ratio: float) -> dict[str, Any]:
    medians = {contender: statistics.median(times) for contender, times in seconds.items()}
    return {"name": name, "seconds": medians, "ratio": ratio}


STUDIES: dict[str, Callable[[float, int], Rows]] = {
    study.__name__: study for study in (transformer, small_calls, compile_leaves)
}
