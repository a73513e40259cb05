"""The two passes over residual streams that the mHC operators share: mixing, and inner products."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._ops._sharding import spec_of, stated
from npujax._ops._tiles import map_token_tiles

# Sums in one pass of the CPU's `inner_products`. Its processors have 16 or 32 vector registers.
_SUMS_AT_ONCE = 24


def unrolls(n: int) -> bool:
    """Past 16 streams a sum over them is not written out, so that compile time stays bounded."""
    return _checks.is_static(n) and 0 < n <= 16


def mix(weights: jax.Array, streams: jax.Array) -> jax.Array:
    """`[..., i, j]` and `[..., i, D]` to `[..., j, D]`, in the dtype of `weights`."""
    n, wide = streams.shape[-2], weights.dtype
    if not unrolls(n):
        return jnp.einsum("...ij,...id->...jd", weights, streams.astype(wide), precision="highest")

    # Either form is one elementwise pass with no wide copy of the streams, and several times faster
    # than the `einsum`. The CPU's sum is slow, and a GPU would copy the unrolled form's slices.
    def summed() -> jax.Array:
        return jnp.sum(weights[..., None] * streams[..., None, :].astype(wide), axis=-3)

    def unrolled() -> jax.Array:
        terms = [weights[..., i, :, None] * streams[..., i, None, :].astype(wide) for i in range(n)]
        return sum(terms[1:], terms[0])

    return lax.platform_dependent(cpu=unrolled, default=summed)


def inner_products(wide: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """For `[..., j, D]` streams and each other `[..., i, D]`, the `[..., i, j]` sums over D."""
    n, arrays = streams.shape[-2], [streams, *others]
    if not unrolls(n):
        return _by_dots(wide, *arrays)

    def on_cpu() -> list[jax.Array]:
        if n <= 8:  # Beyond that, dots are the faster to run and far the faster to compile.
            return _by_one_reduction(wide, *arrays)
        return map_token_tiles(partial(_by_dots, wide), streams.ndim - 2, wide, arrays)

    return lax.platform_dependent(cpu=on_cpu, default=partial(_by_sums, wide, *arrays))


def _by_dots(wide: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    b, sharding = streams.astype(wide), stated(spec_of(streams)[:-2], streams)
    inner = partial(jnp.einsum, "...id,...jd->...ij", precision="highest", out_sharding=sharding)
    return [inner(a.astype(wide), b) for a in others]


def _by_sums(wide: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """A GPU fuses these with a `mix` into one pass. It would copy slices of an input."""
    b = streams[..., None, :, :].astype(wide)
    products = [jnp.unstack(a[..., None, :].astype(wide) * b, axis=-3) for a in others]
    rows = [[part.sum(-1) for part in parts] for parts in products]
    # Without the barrier one sum joins the stack instead, and reads the streams again.
    return [jnp.stack(parts, axis=-2) for parts in lax.optimization_barrier(rows)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_one_reduction(wide: np.dtype, streams: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """A reduction of many operands is the CPU's only loop with several results.

    It reads each stream once and needs no wide copy, which makes it up to 3 times as fast as dots.
    """
    n = streams.shape[-2]
    rows = [(k, i) for k, other in enumerate(others) for i in range(other.shape[-2])]
    step, sums, arrays = max(1, _SUMS_AT_ONCE // n), [], [streams, *others]

    def take(k: int, i: int) -> jax.Array:
        # XLA would merge the slices' conversions into a copy of the array, but for the barrier.
        arrays[k] = lax.optimization_barrier(arrays[k])
        return _stream(arrays[k], i).astype(wide)

    for start in range(0, len(rows), step):
        right = [take(0, j) for j in range(n)]
        left = [take(k + 1, i) for k, i in rows[start : start + step]]
        terms = [a * b for a in left for b in right]
        zeros = [wide.type(0)] * len(terms)
        sums += lax.reduce(
            terms, zeros, lambda a, b: [*map(operator.add, a, b)], [terms[0].ndim - 1]
        )
    by_row = iter(jnp.stack(sums[i : i + n], axis=-1) for i in range(0, len(sums), n))
    return [jnp.stack([next(by_row) for _ in range(a.shape[-2])], axis=-2) for a in others]


@_by_one_reduction.defjvp
def _as_dots(wide: np.dtype, primals: Any, tangents: Any) -> Any:
    # The value is not taken from the dots: under `vmap` they would put the batch axis elsewhere.
    return _by_one_reduction(wide, *primals), jax.jvp(partial(_by_dots, wide), primals, tangents)[1]


def _stream(streams: jax.Array, i: int) -> jax.Array:
    if streams.dtype != jnp.bfloat16:
        return streams[..., i, :]
    # JAX 0.10 slices bfloat16 by widening it and rounding it again, which doubles the time.
    bits = streams.view(jnp.uint16)[..., i, :].astype(jnp.uint32)
    return (bits * np.uint32(2**16)).view(jnp.float32)  # A shift would be guarded by a select.
