"""What a case is made of."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

# One call. It returns the arrays on which the contenders must agree.
Run = Callable[[], Any]


@dataclass
class Case:
    """A contender is built only when asked for, since each holds a copy of the inputs."""

    size: str
    ours: Callable[[], "Jitted"]
    plain: Callable[[], "Jitted"]
    pytorch: Callable[[], Run]
    least_bytes: int  # What any implementation must read and write.


class Jitted:
    """A compiled `f(*arguments)`. With `donate`, it turns a first argument into the next one."""

    def __init__(self, f: Callable[..., Any], *arguments: Any, donate: bool = False) -> None:
        self.source, self.arguments, self.donate = f, list(arguments), donate
        if donate:
            self.arguments[0] = jax.tree.map(jnp.copy, arguments[0])
        start = time.perf_counter()
        self.f = jax.jit(f, donate_argnums=(0,) if donate else ()).lower(*arguments).compile()
        self.compile_seconds = time.perf_counter() - start

    def __call__(self) -> Any:
        result = self.f(*self.arguments)
        if not self.donate:
            return result
        self.arguments[0] = result
        return result[0]

    def not_donating(self) -> Run:
        return Jitted(self.source, *self.arguments)


_seeds = itertools.count()


def normal(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """A repeated block of odd length, which is quick to make at any size."""
    block = np.random.default_rng(next(_seeds)).standard_normal(min(math.prod(shape), 1_000_003))
    return jnp.asarray(np.resize(block.astype(jnp.dtype(dtype)), shape))


def to_torch(array: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(array).clone()


def nbytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


def count(scale: float, cpu: int, gpu: int) -> int:
    return max(1, round(scale * (cpu if jax.default_backend() == "cpu" else gpu)))
