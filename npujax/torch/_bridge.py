"""Calls `npujax.compat` on `npu` tensors, and makes the call differentiable."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from npujax.torch import _memory


@contextmanager
def _in_jax() -> Iterator[None]:
    """On the CPU, where the memory is, with 64-bit types kept, and raising what a card raises."""
    try:
        with jax.default_device("cpu"), jax.enable_x64(), torch._C.DisableTorchFunction():
            yield
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None


def _array(tensor: Tensor) -> np.ndarray:
    """A view, which JAX reads in place if it is contiguous and aligned."""
    host = _memory.on_host(tensor)
    if host.dtype == torch.bfloat16:
        return host.view(torch.int16).numpy().view(jnp.bfloat16)
    return host.numpy()


def call_in_place(f: Callable[..., Any], arguments: dict[str, Any], written: list[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in written):
        raise RuntimeError(
            f"{f.__name__} writes in place and has no gradient, but a tensor that it writes"
            " requires one; pass p.data, or call it under torch.no_grad()"
        )
    with _in_jax():
        f(**jax.tree.map(lambda a: _array(a) if isinstance(a, Tensor) else a, arguments))
    torch.autograd.graph.increment_version(written)


def call(f: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    """The results of `f`, always as a tuple."""
    tensors = {name: a for name, a in arguments.items() if isinstance(a, Tensor)}
    options = tuple((name, a) for name, a in arguments.items() if name not in tensors)
    return _Differentiable.apply(_Bound(f, tuple(tensors), options), *tensors.values())


@dataclass(frozen=True)
class _Bound:
    """`f` as a function of its arrays alone. Equal ones share a compilation."""

    f: Callable[..., Any]
    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        result = self.f(**dict(zip(self.names, arrays, strict=True)), **dict(self.options))
        return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class _Pullback:
    """From `f`'s `count` inputs and its results' gradients, the gradients of the `wanted` ones."""

    f: Callable[..., tuple[Any, ...]]
    count: int
    wanted: tuple[bool, ...]

    # Under `jit`, what the gradients do not need of the forward pass is not computed again.
    @partial(jax.jit, static_argnums=0)
    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        gradients = jax.vjp(self.f, *arrays[: self.count])[1](arrays[self.count :])
        return tuple(g if keep else None for g, keep in zip(gradients, self.wanted, strict=True))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, f: Callable[..., Sequence[Any]], *tensors: Any) -> tuple[Any, ...]:
        ctx.f = f
        ctx.save_for_backward(*tensors)
        index = tensors[0].device.index
        with _in_jax():
            # Awaited here, since the caller may go on to overwrite what JAX is reading.
            results = jax.block_until_ready(f(*jax.tree.map(_array, tensors)))
            return jax.tree.map(lambda r: _memory.on_device(torch.from_dlpack(r), index), results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        inputs = ctx.saved_tensors
        pullback = _Pullback(ctx.f, len(inputs), tuple(ctx.needs_input_grad[1:]))
        return None, *_Differentiable.apply(pullback, *inputs, *gradients)
