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
from benchmarks.case import Case, count, from_functions, normal, on_gpu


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
        shares_keys = query.shape[1] > key.shape[1]
        out = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=shares_keys
        )
        return out.transpose(1, 2)

    if awkward:
        shapes = [(3, 1 + count(scale, 508, 2038), heads, 80) for heads in (9, 3, 3)]
    elif on_gpu():
        shapes = [(2, 1 + count(scale, 4095, 4095), heads, 128) for heads in (32, 8, 8)]
    else:
        shapes = [(1, 1 + count(scale, 2047, 2047), 8, 128)] * 3
    arrays = [normal(shape, dtype) for shape in shapes]
    return _case("attention", pytorch, *arrays, gradients=3, options={"is_causal": True})


def packed_attention(dtype: Any, scale: float) -> Case:
    tokens = 12 + count(scale, 2036, 16372)
    lengths = 1 + _uneven(tokens - 12, 12)
    ends, longest = np.cumsum([0, *lengths]).tolist(), int(lengths.max())

    def in_a_loop(*arrays: torch.Tensor) -> torch.Tensor:
        sequences = zip(
            *(a.transpose(0, 1)[None].split(lengths.tolist(), 2) for a in arrays), strict=True
        )
        attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return torch.cat([attend(*sequence) for sequence in sequences], 2)[0].transpose(0, 1)

    def flash(*arrays: torch.Tensor) -> torch.Tensor:
        """PyTorch's own kernel for sequences of different lengths, which only a GPU has."""
        bounds = torch.tensor(ends, dtype=torch.int32, device=arrays[0].device)
        sizes = bounds, bounds, longest, longest
        return torch.ops.aten._flash_attention_forward(*arrays, *sizes, 0.0, True, False)[0]

    head_counts = (32, 8, 8) if on_gpu() else (8, 2, 2)
    arrays = [normal((tokens, heads, 128), dtype) for heads in head_counts]
    options = {"query_lengths": lengths, "is_causal": True}
    pytorch = flash if on_gpu() else in_a_loop
    return _case("packed_attention", pytorch, *arrays, gradients=3, options=options)


def grouped_matmul(dtype: Any, scale: float, backward: bool = False) -> Case:
    def in_a_loop(lhs: torch.Tensor, rhs: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        groups = zip(lhs.split(sizes.tolist()), rhs.unbind(), strict=True)
        return torch.cat([rows @ matrix for rows, matrix in groups])

    def grouped(lhs: torch.Tensor, rhs: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(lhs, rhs, sizes.cumsum(0, dtype=torch.int32))

    groups, inner, columns = (64, 2048, 1536) if on_gpu() else (16, 1024, 768)
    lhs = normal((count(scale, 8192, 65536), inner), dtype)
    rhs, sizes = normal((groups, inner, columns), dtype), jnp.asarray(_uneven(len(lhs), groups))
    pytorch = grouped if on_gpu() and dtype == "bfloat16" else in_a_loop
    return _case("grouped_matmul", pytorch, lhs, rhs, sizes, gradients=2 if backward else 0)


def routing(dtype: Any, scale: float) -> Case:
    """Each token goes to 2 of 16 experts, and comes back."""

    def there_and_back(module: Any, tokens: jax.Array, probs: jax.Array, ids: jax.Array) -> Any:
        copies, positions, _ = module.moe_permute(tokens, ids, 16)
        # The barrier stands for the experts, and keeps XLA from skipping the copies.
        return module.moe_unpermute(jax.lax.optimization_barrier(copies), positions, probs)

    def pytorch(tokens: torch.Tensor, probs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        order = ids.flatten().argsort(stable=True)
        copies = tokens.index_select(0, order // 2)
        returned = copies.index_select(0, order.argsort()).view(*ids.shape, -1)
        return (returned * probs[..., None]).sum(1).to(tokens.dtype)

    tokens = normal((count(scale, 4096, 16384), 4096), dtype)
    ids = jnp.asarray(np.random.default_rng(0).integers(16, size=(len(tokens), 2)))
    arrays = [tokens, normal(ids.shape, "float32"), ids]
    ours, plain = (partial(there_and_back, module) for module in (npujax, plain_transformer))
    return from_functions(ours, plain, pytorch, arrays, gradients=2)


def _uneven(total: int, parts: int) -> np.ndarray:
    random = np.random.default_rng(0)
    return random.multinomial(total, random.dirichlet(np.full(parts, 2)))
