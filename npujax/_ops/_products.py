"""Matrix products that accumulate in at least float32."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from npujax import _checks
from npujax._ops._sharding import stated

Axes = tuple[tuple[int, ...], tuple[int, ...]]


def product(
    a: jax.Array,
    b: jax.Array,
    summed: Axes,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
    *,
    spec: tuple,
) -> jax.Array:
    """The product of arrays of one dtype over the `summed` axes, sharded as `spec` says."""
    wide, sharding = _checks.wide_dtype(a), stated(spec, a, b)

    def direct(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.dot_general(a, b, (summed, ((), ())), precision, wide, out_sharding=sharding)

    # The CPU's float32 product is 15% to 30% faster than its bfloat16 one, which pays for
    # widening unless an operand is little more than a vector.
    def widened(a: jax.Array, b: jax.Array) -> jax.Array:
        return direct(a.astype(wide), b.astype(wide))

    if a.dtype != jnp.bfloat16 or not _checks.is_static(a.size, b.size):
        return direct(a, b)
    if min(a.size, b.size) < 64 * math.prod(a.shape[axis] for axis in summed[0]):
        return direct(a, b)
    return lax.platform_dependent(a, b, cpu=widened, default=direct)


def bfloat16_parts(value: jax.Array) -> jax.Array:
    """`[..., 3]`: three bfloat16 numbers whose sum is each float32 value."""
    parts = []
    for _ in range(3):
        # XLA may drop a round trip through bfloat16, but keeps this.
        parts.append(lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7))
        value -= parts[-1]
    return jnp.stack(parts, axis=-1).astype(jnp.bfloat16)
