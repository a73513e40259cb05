"""The stand-in's costs. It changes PyTorch for good, so each part runs in a process of its own."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import npujax.torch
from benchmarks.case import count
from benchmarks.measure import (
    Rows,
    apart,
    check_agreement,
    median_ratio,
    peak_bytes,
    study_row,
    take_turns,
)

WIDTH, HEADS, EXPERTS, CLASSES = 128, 4, 4, 512
SHORTEST = 24


def study(scale: float, rounds: int) -> Rows:
    return [apart(_fused_adamw, scale, rounds), _new_lengths(scale)]


def _fused_adamw(scale: float, rounds: int) -> dict[str, Any]:
    """A step over BERT-base's tensors. The ratio is our time over that of PyTorch's fused one."""
    npujax.torch.install()
    import torch_npu
    import transformers

    config = transformers.BertConfig(
        num_hidden_layers=count(scale, 12, 12), vocab_size=count(scale, 30522, 30522)
    )
    weights = list(transformers.BertModel(config).parameters())

    def stepping(make: Callable[..., Any], device: str, **options: Any) -> Callable[[], Any]:
        params = [weight.detach().to(device, copy=True) for weight in weights]
        for param in params:
            param.grad = param.cos()
        optimizer = make(params, **options)
        return lambda: optimizer.step() or params[-1].cpu()

    runs = {
        "npujax": stepping(torch_npu.optim.NpuFusedAdamW, "npu"),
        "pytorch": stepping(torch.optim.AdamW, "cpu", fused=True),
    }
    check_agreement(runs, 1e-5)
    seconds = take_turns(runs, 2 * rounds)
    return study_row("stand_in/fused_adamw", seconds, median_ratio(*seconds.values()))


def _new_lengths(scale: float) -> dict[str, Any]:
    """A whole run, with its compiling, at a new length in each step, over one at their mean."""
    lengths = SHORTEST + np.random.default_rng(0).permutation(count(scale, 1000, 1000))
    runs = {"new": lengths.tolist(), "fixed": [int(lengths.mean())] * len(lengths)}
    results = {name: apart(_train, lengths) for name, lengths in runs.items()}
    seconds = {name: [elapsed] for name, (elapsed, _) in results.items()}
    row = study_row("stand_in/new_lengths", seconds, median_ratio(*seconds.values()))
    return {**row, "peak_bytes": {name: peak for name, (_, peak) in results.items()}}


def _train(lengths: list[int]) -> tuple[float, int]:
    """The seconds and the peak of memory, for one small block of little but Ascend's operators."""
    npujax.torch.install()
    import torch_npu

    shapes = (WIDTH,), (3 * WIDTH, WIDTH), (CLASSES, WIDTH // 2)
    gamma, to_heads, to_logits = params = [
        torch.randn(shape, device="npu") / 16 for shape in shapes
    ]
    optimizer = torch_npu.optim.NpuFusedAdamW([param.requires_grad_() for param in params])
    hidden = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    causal = {"atten_mask": hidden, "sparse_mode": 3, "keep_prob": 0.9}

    start = time.perf_counter()
    for length in lengths:
        x = torch.randn(length, WIDTH, device="npu")
        angles = torch.randn(1, length, 1, WIDTH // HEADS, device="npu")
        x = torch_npu.npu_linear(torch_npu.npu_rms_norm(x, gamma)[0], to_heads)
        query, key, value = x.view(1, length, 3 * HEADS, -1).chunk(3, 2)
        query, key = (torch_npu.npu_rotary_mul(a, angles.cos(), angles.sin()) for a in (query, key))
        x = torch_npu.npu_fusion_attention(query, key, value, HEADS, "BSND", **causal)[0]
        probs, experts = torch.rand(length, EXPERTS, device="npu").topk(2)
        copies, positions = torch_npu.npu_moe_token_permute(x.view(length, WIDTH), experts)
        x = torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(copies), positions, probs)
        logits = torch_npu.npu_linear(x, to_logits)
        optimizer.zero_grad()
        torch_npu.npu_cross_entropy_loss(logits, experts[:, 0])[0].backward()
        optimizer.step()
    return time.perf_counter() - start, peak_bytes()
