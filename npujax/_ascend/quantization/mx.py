"""The MX formats: float8 in blocks of 32, each with a power of two for its scale.

Ascend stores a scale as its exponent's byte, and the blocks in pairs: block `c` is at `c // 2` on
its axis, and at `c % 2` on a new last axis.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.segments import segments
from npujax._core.spoiling import spoiled
from npujax._ops.quantization import api

BLOCK = 32
SCALE_DTYPE = 293  # Ascend's number for the scales' dtype, `float8_e8m0fnu`.


def pairs_in(length: int) -> int:
    return -(-length // (2 * BLOCK))


def _to_pairs(scale: jax.Array, axis: int) -> jax.Array:
    exponents = (lax.bitcast_convert_type(scale, jnp.uint32) >> 23).astype(jnp.uint8)
    count = scale.shape[axis]
    padded = jnp.pad(exponents, [(0, count % 2 if a == axis else 0) for a in range(scale.ndim)])
    paired = padded.reshape(*scale.shape[:axis], (count + 1) // 2, 2, *scale.shape[axis + 1 :])
    return jnp.moveaxis(paired, axis + 1, -1)


def from_pairs(stored: jax.Array, axis: int) -> jax.Array:
    """The scales in float32, with a block after another on `axis`, which counts from 0."""
    exponents = lax.bitcast_convert_type(stored, jnp.uint8).astype(jnp.uint32)
    scales = jnp.where(
        exponents == 255, jnp.nan, lax.bitcast_convert_type(exponents << 23, jnp.float32)
    )
    return lax.collapse(jnp.moveaxis(scales, -1, axis + 1), axis, axis + 2)


def for_each_value(stored: jax.Array, axis: int, length: int) -> jax.Array:
    repeated = jnp.repeat(from_pairs(stored, axis), BLOCK, axis)
    return lax.slice_in_dim(repeated, 0, length, axis=axis)


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def quantize(x: jax.Array, dtype: Any, axis: int, size: int, rule: str) -> tuple[Any, Any]:
    block = [size if a == axis else 1 for a in range(x.ndim)]
    q, scale = api.quantize(x.astype(jnp.float32), dtype, block=block, scale_rule=rule)
    return q, _to_pairs(scale, axis)


def grouped_places(sizes: jax.Array, rows: int) -> jax.Array:
    """Where each row lies when group `g`, from row `r`, starts at pair `r // 64 + g`.

    A row that is in no group gets a place past the end.
    """
    groups, row = segments(sizes, rows), jnp.arange(rows, dtype=jnp.int32)
    group = groups.of(row)
    start = groups.starts.at[group].get(mode="clip")
    places = (start // (2 * BLOCK) + group) * 2 * BLOCK + row - start
    return jnp.where(group < len(sizes), places, 2**31 - 1)


def grouped_pairs(rows: int, groups: int) -> int:
    return rows // (2 * BLOCK) + groups


@partial(jax.jit, static_argnums=(2, 3))
def quantize_groups(x: jax.Array, sizes: jax.Array, dtype: Any, rule: str) -> tuple[Any, Any]:
    rows, width = x.shape
    places = grouped_places(sizes, rows)
    zeros = jnp.zeros((grouped_pairs(rows, len(sizes)) * 2 * BLOCK, width), jnp.float32)
    wide = spoiled(x.astype(jnp.float32), segments(sizes, rows).bad_rows(rows))
    spread_out = zeros.at[places].set(wide, mode="drop")
    q, scale = quantize(spread_out, dtype, 0, BLOCK, rule)
    return q.at[places].get(mode="fill", fill_value=0), scale
