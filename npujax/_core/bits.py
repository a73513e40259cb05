"""Moves 16-bit and 8-bit floats as integers, or in float32.

To update or gather part of such an array of floats, XLA's CPU code widens the whole of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def on_bits(move: Callable[..., jax.Array], places: jax.Array, *arrays: jax.Array) -> jax.Array:
    """`move(places, *arrays)`, which only copies values."""
    dtype = arrays[0].dtype
    if dtype.itemsize > 2 or not jnp.issubdtype(dtype, jnp.floating):
        return move(places, *arrays)

    @jax.custom_jvp
    def moved(places: jax.Array, *arrays: jax.Array) -> jax.Array:
        bits = [lax.bitcast_convert_type(a, f"uint{8 * dtype.itemsize}") for a in arrays]
        return lax.bitcast_convert_type(move(places, *bits), dtype)

    @moved.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        # A value that is copied many times sums those gradients, which must be done in float32.
        wide_arrays = [array.astype(jnp.float32) for array in primals[1:]]
        wide_tangents = [tangent.astype(jnp.float32) for tangent in tangents[1:]]
        _, tangent = jax.jvp(partial(move, primals[0]), wide_arrays, wide_tangents)
        return moved(*primals), tangent.astype(dtype)

    return moved(places, *arrays)


def take_rows(array: jax.Array, places: jax.Array) -> jax.Array:
    """`array[places]`, where a place past the end stands for the last."""
    return on_bits(lambda places, rows: rows.at[places].get(mode="clip"), places, array)


def map_in_floats(f: Callable[[Any], Any], arguments: Any) -> Any:
    """`lax.map(f, arguments)`, whose loop stacks 16-bit results and gradients in float32."""

    def widened(array: jax.Array) -> jax.Array:
        return array.astype(jnp.float32) if array.dtype in (jnp.bfloat16, jnp.float16) else array

    def narrowed(wide: Any, like: Any) -> Any:
        return jax.tree.map(lambda array, other: array.astype(other.dtype), wide, like)

    dtypes = []  # Tracing the loop finds those of the results.

    def step(wide: Any) -> Any:
        results = f(narrowed(wide, arguments))
        dtypes.append(jax.tree.map(jax.typeof, results))
        return jax.tree.map(widened, results)

    return narrowed(lax.map(step, jax.tree.map(widened, arguments)), dtypes[0])
