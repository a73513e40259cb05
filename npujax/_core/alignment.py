"""Rounds sizes up: to whole tiles, or to a power of two so that few sizes need compiling."""

import jax
import jax.numpy as jnp


def padded_to_multiple(array: jax.Array, axis: int, multiple: int, fill: float = 0) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, -array.shape[axis] % multiple
    return jnp.pad(array, widths, constant_values=fill)


def next_power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
