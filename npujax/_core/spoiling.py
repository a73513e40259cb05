"""What is an error when it is concrete cannot be one when it is traced. There it spoils results."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def spoiled_value(dtype: Any) -> np.ndarray:
    """NaN, or for any other kind of number -1, which has every bit set."""
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return np.array(np.nan if is_inexact else -1).astype(dtype)


def spoiled(array: jax.Array, is_bad: jax.Array | None) -> jax.Array:
    """With `spoiled_value` wherever `is_bad` is true. Its axes are the array's leading ones."""
    if is_bad is None:
        return array
    is_bad = jnp.expand_dims(is_bad, range(is_bad.ndim, array.ndim))
    value = spoiled_value(array.dtype)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return jnp.where(is_bad, value, array)
    # A product spoils the gradient too. A selection would make it zero.
    return array * jnp.where(is_bad, value, np.ones_like(value))


def is_within(counts: jax.Array, most: Any) -> jax.Array:
    return (counts >= 0) & (counts <= most)
