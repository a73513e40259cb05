"""Tensors on `npu`, for the stand-in's tests and the families' `stand_in_cases.py`."""

import torch

HALF, BF16 = torch.float16, torch.bfloat16


def npu(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to("npu", dtype)


def half(*shape, seed=0):
    return npu(*shape, dtype=HALF, seed=seed)


def rand(*shape, dtype=torch.float32):
    """It needs a gradient. Like the two below, it draws from PyTorch's global generator."""
    return torch.randn(shape).to("npu", dtype).requires_grad_()


def flags(*shape):
    return (torch.rand(shape) < 0.3).npu()


def ids(high, *shape):
    return torch.randint(high, shape).npu()
