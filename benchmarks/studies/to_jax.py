"""transformers' own Llama through `to_jax`, beside the fine-tuning example's and `torch.compile`.

It is `language_model`'s step. `pytorch_backend` is `torch.compile` with npujax as its back end.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

import npujax
from benchmarks.case import Run
from benchmarks.measure import Rows
from benchmarks.studies import language_model
from benchmarks.studies.language_model import DECAY, LR, Steps
from npujax.torch import to_jax

CONTENDERS = "to_jax", "npujax", "pytorch_compiled", "pytorch_backend"


def build(contender: str, dtype: str, scale: float) -> Run:
    if contender != "to_jax":
        return language_model.build(contender, dtype, scale)
    settings = language_model.settings_of(scale)
    model = language_model.in_transformers(settings, dtype)
    apply, params, buffers = to_jax(model)
    model.to("meta")  # This frees PyTorch's copy of the weights.
    optimizer = npujax.optim.adamw(LR, weight_decay=DECAY, moment_dtype=dtype)

    def loss_of(params: Any, windows: np.ndarray) -> jax.Array:
        ids, labels = windows[:, :-1], windows[:, 1:]
        output, _ = apply(params, buffers, ids, labels=ids, shift_labels=labels)
        return output.loss

    @partial(jax.jit, donate_argnums=0)
    def step(carry: Any, windows: np.ndarray) -> Any:
        params, state = carry
        loss, grads = jax.value_and_grad(loss_of)(params, windows)
        return optimizer.step(grads, state, params), loss

    windows = language_model.windows_of(settings)
    return language_model.jax_steps(step, (params, optimizer.init(params)), windows)


def study(scale: float, rounds: int) -> Rows:
    steps = Steps("to_jax", build, CONTENDERS)
    return [steps.row("float32", scale, rounds), steps.row("bfloat16", scale, max(1, rounds // 3))]
