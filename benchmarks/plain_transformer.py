"""The transformer's operators as one would write them in JAX without npujax."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


def linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    y = jnp.dot(x, weight.T, precision="highest")
    return y if bias is None else y + bias


def rms_norm(x: jax.Array, gamma: jax.Array, epsilon: float = 1e-6) -> jax.Array:
    wide = x.astype(jnp.float32)
    rstd = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + epsilon)
    return (wide * rstd * gamma).astype(x.dtype)


def add_rms_norm(x: jax.Array, residual: jax.Array, gamma: jax.Array, epsilon: float) -> Any:
    return rms_norm(x + residual, gamma, epsilon), x + residual


def swiglu(x: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    return jax.nn.silu(a) * b


def rotary_mul(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    return (x * cos + jnp.concatenate([-b, a], -1) * sin).astype(x.dtype)


def cross_entropy(logits: jax.Array, labels: jax.Array, reduction: str = "none") -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return losses.mean() if reduction == "mean" else losses


def attention(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
    by_cudnn = jax.default_backend() == "gpu" and query.dtype != jnp.float32
    implementation: Any = "cudnn" if by_cudnn else "xla"
    return jax.nn.dot_product_attention(query, key, value, implementation=implementation, **options)


def packed_attention(*arrays: jax.Array, query_lengths: np.ndarray, **options: Any) -> jax.Array:
    """One call for each sequence, which needs static lengths."""
    starts = np.cumsum(query_lengths)[:-1]
    sequences = zip(*(jnp.split(array, starts) for array in arrays), strict=True)
    return jnp.concatenate([attention(*sequence, **options) for sequence in sequences])


def moe_permute(tokens: jax.Array, expert_ids: jax.Array, num_experts: int) -> Any:
    order = jnp.argsort(expert_ids.ravel())
    positions = jnp.argsort(order).reshape(expert_ids.shape)
    sizes = jnp.bincount(expert_ids.ravel(), length=num_experts)
    return tokens[order // expert_ids.shape[1]], positions, sizes


def moe_unpermute(permuted: jax.Array, positions: jax.Array, probs: jax.Array) -> jax.Array:
    return (permuted[positions] * probs[..., None]).sum(1).astype(permuted.dtype)


def grouped_matmul(lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(lhs, rhs, group_sizes, precision="highest")
