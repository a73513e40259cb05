"""The gated delta rule beside transformers' chunked one, and the convolution beside a copy."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next import modeling_qwen3_next

import npujax
from benchmarks.case import Jitted, Run, count, from_functions, normal
from benchmarks.measure import Rows, check_agreement, median_ratio, study_row, take_turns

BF16 = jnp.bfloat16


def _row(
    name: str,
    ours: Callable[..., Any],
    pytorch: Callable[..., Any],
    arrays: list[jax.Array],
    gradients: int,
    peer: str,
    rounds: int,
) -> dict[str, Any]:
    """The ratio is npujax's time over that of `peer`."""
    case = from_functions(ours, ours, pytorch, arrays, gradients)
    runs: dict[str, Run] = {"npujax": case.ours(), "pytorch": case.pytorch()}
    with npujax.kernels(False):
        runs["formula"] = case.ours()
    check_agreement(runs, 2e-2)
    runs["copy"] = Jitted(lambda a: [-a[0]], [jnp.ones(case.least_bytes // 8)], donate=True)
    seconds = take_turns(runs, rounds)
    name = f"recurrent/{name}{'+backward' * bool(gradients)}"
    return study_row(name, seconds, median_ratio(seconds["npujax"], seconds[peer]))


def _delta_rule(tokens: int, rounds: int) -> Rows:
    def ours(*arrays: jax.Array) -> jax.Array:
        return npujax.gated_delta_rule(*arrays)[0]

    def pytorch(*tensors: torch.Tensor) -> torch.Tensor:
        # Unwrapped, since transformers would put an installed kernel in its place.
        return inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)(*tensors)[0]

    query, key, value = (normal((1, tokens, 16, 128), BF16) for _ in range(3))
    log_decay = -abs(normal((1, tokens, 16), jnp.float32)) / 16
    beta = jax.nn.sigmoid(normal((1, tokens, 16), BF16))
    arrays = [query, key / 128**0.5, value, log_decay, beta]
    return [_row("gated_delta_rule", ours, pytorch, arrays, n, "pytorch", rounds) for n in (0, 5)]


def _convolution(tokens: int, rounds: int) -> Rows:
    def ours(x: jax.Array, weight: jax.Array) -> jax.Array:
        return npujax.causal_conv1d(x, weight)[0]

    def pytorch(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.conv1d(x.mT, weight.T[:, None], padding=3, groups=8192)[..., :tokens].mT

    arrays = [normal((1, tokens, 8192), BF16), normal((4, 8192), BF16)]
    return [_row("causal_conv1d", ours, pytorch, arrays, n, "copy", rounds) for n in (0, 2)]


def study(scale: float, rounds: int) -> Rows:
    tokens = count(scale, 2048, 8192)
    return _delta_rule(tokens, rounds) + _convolution(tokens, rounds)
