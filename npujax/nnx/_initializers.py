"""The starting values of the layers' parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from npujax._core import checks


def lecun_normal(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """`[out, in]` with a variance of 1 / in. One seed gives every dtype the same values."""
    draw = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)
    return draw(key, shape, jnp.float32).astype(dtype)


def initialized(
    name: str, initializer: nnx.Initializer, rngs: nnx.Rngs, shape: tuple[int, ...], dtype: Any
) -> Any:
    """An array, or one that `nnx.with_partitioning` has wrapped with its metadata."""
    if not callable(initializer):
        raise TypeError(f"{name} must be an initializer, got {type(initializer).__name__}")
    value = initializer(rngs.params(), shape, dtype)
    array = value.raw_value if isinstance(value, nnx.VariableMetadata) else value
    checks.floats(**{f"{name}'s result": array})
    checks.shape(f"{name}'s result", array, shape, "the one that it was given")
    return value if isinstance(value, nnx.VariableMetadata) else jnp.asarray(value)
