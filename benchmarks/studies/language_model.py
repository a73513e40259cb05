"""A whole training step of `llm.llama`, in SmolLM2-135M's shape and with random weights."""

import copy
import os
import timeit
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import optax
import torch
import transformers

import npujax
from benchmarks import plain_transformer
from benchmarks.case import Run, count, on_gpu
from benchmarks.cases import optax_step
from benchmarks.measure import (
    ALLOCATOR,
    Rows,
    apart,
    check_agreement,
    median_ratio,
    peak_bytes,
    study_row,
    take_turns,
)
from llm import llama
from llm.config import config_of
from llm.layout import layout_of, weights_from
from llm.tuning.trainer import training_step

CONTENDERS = "npujax", "jax", "pytorch", "pytorch_compiled"
LR, DECAY = 1e-4, 0.01

Settings = transformers.LlamaConfig


def settings_of(scale: float) -> Settings:
    return Settings(
        vocab_size=1 + count(scale, 49151, 49151),
        num_hidden_layers=count(scale, 30, 30),
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )


def weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    return 0.04 * values + (len(shape) == 1)


def params_of(settings: Settings, dtype: str) -> llama.Weights:
    return weights_from(layout_of(settings), weight, dtype)


def jax_steps(step: Callable[..., Any], carry: Any, *arguments: Any) -> Run:
    """`step(carry, *arguments)` gives the next `carry` and the loss."""

    def run() -> jax.Array:
        nonlocal carry
        carry, loss = jax.block_until_ready(step(carry, *arguments))
        return loss

    return run


def pytorch_steps(forward: Callable[[], torch.Tensor], optimizer: torch.optim.Optimizer) -> Run:
    def run() -> torch.Tensor:
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run


def _in_jax(contender: str, settings: Settings, dtype: str, windows: np.ndarray) -> Run:
    config, params = config_of(settings), params_of(settings, dtype)
    if contender == "npujax":
        optimizer = npujax.optim.adamw(LR, weight_decay=DECAY, moment_dtype=dtype)
        step = training_step(config, optimizer)
    else:
        optimizer = optax.adamw(LR, weight_decay=DECAY)

        @partial(jax.jit, donate_argnums=0)
        def step(carry: Any, windows: jax.Array) -> Any:
            with mock.patch.object(llama, "npujax", plain_transformer):
                loss, grads = jax.value_and_grad(partial(llama.loss, config))(carry[0], windows)
            return optax_step(optimizer, carry, grads), loss

    return jax_steps(step, (params, optimizer.init(params)), windows)


def in_transformers(settings: Settings, dtype: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(settings), dtype=dtype)
    for name, param in model.named_parameters():
        param.data.copy_(torch.from_numpy(weight(name, param.shape)))
    return model.to("cuda" if on_gpu() else "cpu")


def _in_pytorch(contender: str, settings: Settings, dtype: str, windows: np.ndarray) -> Run:
    model = in_transformers(settings, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=DECAY, fused=True)
    tokens = torch.from_numpy(windows).long().to(model.device)

    def loss() -> torch.Tensor:
        scores = model(tokens[:, :-1]).logits.float()
        return torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())

    backend = {"pytorch_compiled": "inductor", "pytorch_backend": "npujax"}.get(contender)
    forward = torch.compile(loss, backend=backend) if backend else loss
    return pytorch_steps(forward, optimizer)


def windows_of(settings: Settings) -> np.ndarray:
    batch, length = (2, 2048) if on_gpu() else (1, 512)
    windows = np.random.default_rng(0).integers(settings.vocab_size, size=(batch, length + 1))
    return windows.astype(np.int32)


def build(contender: str, dtype: str, scale: float) -> Run:
    """Each call takes a step, and returns the loss before it."""
    settings = settings_of(scale)
    in_framework = _in_pytorch if contender.startswith("pytorch") else _in_jax
    return in_framework(contender, settings, dtype, windows_of(settings))


class Steps(NamedTuple):
    """The time and the peak memory of training steps. The first contender is npujax."""

    name: str
    build: Callable[[str, str, float], Run]  # From a contender, a variant and the scale.
    contenders: tuple[str, ...]

    def row(self, variant: str, scale: float, rounds: int) -> dict[str, Any]:
        """The ratio is npujax's time over the fastest peer's."""
        seconds = apart(self.times, variant, scale, rounds)
        ours, *peers = seconds.values()
        ratio = max(median_ratio(ours, peer) for peer in peers)
        # Memory is measured with the allocator's defaults, since the benchmark's never returns any.
        environment = {name: value for name, value in os.environ.items() if name not in ALLOCATOR}
        with mock.patch.dict(os.environ, environment, clear=True):
            alone = {c: apart(self.alone, c, variant, scale) for c in self.contenders}
        return study_row(f"{self.name}/{variant}", seconds, ratio) | {
            "first_step_seconds": {contender: first for contender, (first, _) in alone.items()},
            "peak_bytes": {contender: peak for contender, (_, peak) in alone.items()},
        }

    def times(self, variant: str, scale: float, rounds: int) -> dict[str, list[float]]:
        runs = {contender: self.build(contender, variant, scale) for contender in self.contenders}
        for _ in range(2):  # The second loss shows the gradients and the update too.
            check_agreement(runs, 2e-2 if variant == "bfloat16" else 1e-3)
        return take_turns(runs, rounds)

    def alone(self, contender: str, variant: str, scale: float) -> tuple[float, int]:
        """The seconds of the first step, and the peak memory of three."""
        run = self.build(contender, variant, scale)
        first, *_ = [timeit.timeit(run, "gc.enable()", number=1) for _ in range(3)]
        return first, _peak_of(contender)


def _peak_of(contender: str) -> int:
    if not on_gpu():
        return peak_bytes()
    if contender.startswith("pytorch"):
        return torch.cuda.max_memory_allocated()
    statistics: Any = jax.devices()[0].memory_stats()
    return statistics["peak_bytes_in_use"]


def study(scale: float, rounds: int) -> Rows:
    steps = Steps("language_model", build, CONTENDERS)
    # Without bfloat16 instructions, PyTorch's step in that dtype takes many seconds.
    return [steps.row("float32", scale, rounds), steps.row("bfloat16", scale, max(1, rounds // 3))]
