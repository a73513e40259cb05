"""The example's training step at width 1024. The ratio is of the overheads over `plain`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import npujax
from benchmarks import plain_mhc
from benchmarks.case import Jitted, Run, count
from benchmarks.cases import our_step
from benchmarks.measure import Rows, check_agreement, median_ratio, study_row, take_turns
from demo import model as byte_model


class _PlainJax(byte_model.Constrained):
    def __call__(self, x: Any, /) -> jax.Array:
        h_in, h_post, logits = plain_mhc.mhc_pre(x, self.phi[...], self.alpha[...], self.bias[...])
        return plain_mhc.mhc_post(x, plain_mhc.mhc_sinkhorn(logits), self.sublayer(h_in), h_post)


def study(scale: float, rounds: int) -> Rows:
    width = 32 * count(scale, 32, 32)
    text = jax.random.randint(jax.random.key(0), (count(1, 16, 128), 65), 0, 256)
    optimizer = npujax.optim.adamw(1e-4)

    def build(residual: str, dtype: str, connect: Any = None) -> Run:
        config = byte_model.Config(residual, dtype, width=width)
        model = byte_model.Model(config, jax.random.key(0), connect)
        graph, params = nnx.split(model)

        def loss(params: Any, text: jax.Array) -> jax.Array:
            scores = nnx.merge(graph, params)(text[:, :-1])[0]
            return optax.softmax_cross_entropy_with_integer_labels(scores, text[:, 1:]).mean()

        def step(carry: Any, text: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(carry[1], text)
            return value, *our_step(optimizer, carry[1:], grads)

        return Jitted(step, (jnp.float32(0), params, optimizer.init(params)), text, donate=True)

    rows = []
    for dtype in ("float32", "bfloat16"):
        runs = {"npujax": build("mhc", dtype), "jax": build("mhc", dtype, _PlainJax)}
        check_agreement(runs, 1e-3)
        seconds = take_turns({**runs, "plain": build("plain", dtype)}, 2 * rounds)
        overhead = {name: median_ratio(seconds[name], seconds["plain"]) - 1 for name in runs}
        row = study_row(f"transformer/{dtype}", seconds, overhead["npujax"] / overhead["jax"])
        rows.append({**row, "overhead": overhead})
    return rows
