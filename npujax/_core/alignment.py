"""Fills up the last tile of an axis, for code that takes only whole ones."""

import jax
import jax.numpy as jnp


def padded_to_multiple(array: jax.Array, axis: int, multiple: int, fill: float = 0) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths, constant_values=fill)
