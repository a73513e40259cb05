"""The sums over the streams in the forms that a GPU needs. `make gpu-check` holds them to it.

As matrix products, each would be a kernel of its own, on a float32 copy of the streams.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._core.products import Axes, product
from npujax._ops.mhc import formula


def _are_few(n: int) -> bool:
    """Past 16 streams a sum is left as a product, so that compile time stays bounded."""
    return checks.is_static(n) and 0 < n <= 16


def _mix(weights: jax.Array, streams: jax.Array) -> jax.Array:
    if not _are_few(streams.shape[-2]):
        return formula.mix(weights, streams)
    return jnp.sum(weights[..., None] * streams[..., None, :].astype(weights.dtype), axis=-3)


def _inner_products(dtype: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """As sums of one shape, which XLA fuses with a `_mix` of the streams into one pass."""
    if not _are_few(streams.shape[-2]):
        return formula.inner_products(dtype, streams, *others)
    right = streams[..., None, :, :].astype(dtype)
    sums = []
    for other in others:
        terms = other[..., None, :].astype(dtype) * right
        sums.append([row.sum(-1) for row in jnp.unstack(terms, axis=-3)])
    # Without the barrier one sum joins the stack instead, and reads the streams again.
    return [jnp.stack(rows, axis=-2) for rows in lax.optimization_barrier(sums)]


def _contract(x: jax.Array, other: jax.Array, summed: Axes, spec: tuple) -> jax.Array:
    """As exact as the float32 product, but on the bfloat16 units."""
    if (x.dtype, other.dtype) != (jnp.bfloat16, jnp.float32):
        return formula.contract(x, other, summed, spec)
    return product(x, _bfloat16_parts(other), summed, spec=spec).sum(-1)


def _bfloat16_parts(value: jax.Array) -> jax.Array:
    """`[..., 3]`: three bfloat16 numbers whose sum is each float32 value."""
    parts = []
    for _ in range(3):
        # XLA may drop a round trip through bfloat16, but keeps this.
        part = lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
        parts.append(part)
        value -= part
    return jnp.stack(parts, axis=-1).astype(jnp.bfloat16)


FUSED = formula.Products(_mix, _inner_products, _contract)
