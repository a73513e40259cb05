"""The transformer's operators as npujax, plain JAX and PyTorch would compute them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import npujax
from benchmarks import plain_transformer
from benchmarks.case import Case, count, from_functions, normal


def _case(name: str, pytorch: Callable[..., Any], *arrays: jax.Array, **how: Any) -> Case:
    options = how.pop("options", {})
    ours, plain = (partial(getattr(m, name), **options) for m in (npujax, plain_transformer))
    return from_functions(ours, plain, pytorch, list(arrays), **how)


def rms_norm(dtype: Any, scale: float) -> Case:
    def pytorch(x: torch.Tensor, gamma: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, gamma.shape, gamma, 1e-6)

    x = normal((count(scale, 4096, 16384), 4096), dtype)
    return _case("rms_norm", torch.compile(pytorch), x, normal((4096,), dtype), gradients=2)


def swiglu(dtype: Any, scale: float) -> Case:
    def pytorch(x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return F.silu(a) * b

    x = normal((count(scale, 4096, 16384), 8192), dtype)
    return _case("swiglu", torch.compile(pytorch), x, gradients=1)


def rotary_mul(dtype: Any, scale: float) -> Case:
    def pytorch(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin

    tokens = count(scale, 4096, 16384)
    x, cos, sin = (normal((1, tokens, heads, 128), dtype) for heads in (32, 1, 1))
    case = _case("rotary_mul", torch.compile(pytorch), x, cos, sin, gradients=1)
    return replace(case, least_bytes=case.least_bytes - x.nbytes)  # Its gradient does not read `x`.


def cross_entropy(dtype: Any, scale: float) -> Case:
    def pytorch(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.float(), labels.long(), reduction="none")

    logits = normal((count(scale, 2048, 8192), 32000), dtype)
    labels = jnp.asarray(np.random.default_rng(0).integers(32000, size=len(logits)))
    return _case("cross_entropy", torch.compile(pytorch), logits, labels, gradients=1)


def attention(dtype: Any, scale: float, awkward: bool = False) -> Case:
    def pytorch(*arrays: torch.Tensor) -> torch.Tensor:
        query, key, value = (array.transpose(1, 2) for array in arrays)
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=awkward)
        return out.transpose(1, 2)

    if awkward:
        shapes = [(3, 1 + count(scale, 508, 2038), heads, 80) for heads in (9, 3, 3)]
    else:
        shapes = [(1, 1 + count(scale, 2047, 8191), 8, 128)] * 3
    arrays = [normal(shape, dtype) for shape in shapes]
    return _case("attention", pytorch, *arrays, gradients=3, options={"is_causal": True})


def grouped_matmul(dtype: Any, scale: float, backward: bool = False) -> Case:
    def pytorch(lhs: torch.Tensor, rhs: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        groups = zip(lhs.split(sizes.tolist()), rhs.unbind(), strict=True)
        return torch.cat([rows @ matrix for rows, matrix in groups])

    lhs, rhs = normal((count(scale, 8192, 32768), 1024), dtype), normal((16, 1024, 768), dtype)
    random = np.random.default_rng(0)
    sizes = jnp.asarray(random.multinomial(len(lhs), random.dirichlet(np.full(16, 2))))
    return _case("grouped_matmul", pytorch, lhs, rhs, sizes, gradients=2 if backward else 0)
