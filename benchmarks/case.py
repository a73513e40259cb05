"""What a case is made of."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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


def from_functions(
    ours: Callable[..., Any],
    plain: Callable[..., Any],
    pytorch: Callable[..., Any],
    arrays: list[jax.Array],
    gradients: int,
) -> Case:
    """Each function of the `arrays`, and then the gradients of the first `gradients` of them."""
    result = jax.eval_shape(ours, *arrays)
    grad = normal(result.shape, result.dtype) if gradients else None

    def jitted(f: Callable[..., Any]) -> Jitted:
        def both_ways(grad: jax.Array, *arrays: jax.Array) -> Any:
            y, pull = jax.vjp(lambda *moving: f(*moving, *arrays[gradients:]), *arrays[:gradients])
            return y, *pull(grad)

        return Jitted(both_ways, grad, *arrays) if gradients else Jitted(f, *arrays)

    def in_pytorch() -> Run:
        tensors = [to_torch(a).requires_grad_(i < gradients) for i, a in enumerate(arrays)]
        forward = partial(pytorch, *tensors)
        if grad is None:
            return forward
        grad_tensor = to_torch(grad)
        return lambda: (y := forward(), *torch.autograd.grad(y, tensors[:gradients], grad_tensor))

    size = " x ".join(map(str, arrays[0].shape))
    least = nbytes(arrays, result) + (nbytes(grad, arrays, arrays[:gradients]) if gradients else 0)
    return Case(size, partial(jitted, ours), partial(jitted, plain), in_pytorch, least)


def nbytes(*trees: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trees))


def on_gpu() -> bool:
    return jax.default_backend() != "cpu"


def count(scale: float, cpu: int, gpu: int) -> int:
    return max(1, round(scale * (gpu if on_gpu() else cpu)))
