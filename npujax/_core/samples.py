"""What a family's `samples.py` offers `python -m npujax --check`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Size(NamedTuple):
    """About how large a family's samples are, and their dtype."""

    name: str
    tokens: int
    width: int
    dtype: Any

    def normal(self, *shape: int, dtype: Any = None, scale: float = 1) -> jax.Array:
        """A repeated block of random numbers, of prime length. It is quick to make at any size."""
        block = scale * _random.standard_normal(min(math.prod(shape), 100_003))
        return jnp.asarray(np.resize(block.astype(dtype or self.dtype), shape))

    def lengths(self, count: int, total: int) -> np.ndarray:
        """Uneven lengths with this total, of which the second is 0."""
        shares = np.insert(_random.dirichlet(np.full(count - 1, 2.0)), 1, 0)
        return _random.multinomial(total, shares).astype(np.int32)

    def integers(self, high: int, *shape: int) -> np.ndarray:
        return _random.integers(high, size=shape, dtype=np.int32)


_random = np.random.default_rng(0)


class Sample(NamedTuple):
    name: str
    f: Callable[..., Any]
    arrays: list[jax.Array]
    has_gradients: bool = True  # Whether the gradients of all the arrays are checked too.
