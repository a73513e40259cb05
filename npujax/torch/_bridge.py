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

from npujax._core import card
from npujax.torch import _memory


@contextmanager
def card_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None


@contextmanager
def _in_jax() -> Iterator[None]:
    """On the CPU, where the memory is, with 64-bit types kept, and raising what a card raises."""
    with (
        card_errors(),
        jax.default_device("cpu"),
        jax.enable_x64(),
        torch._C.DisableTorchFunction(),
    ):
        yield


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
        f(**jax.tree.map(_read, arguments))
    torch.autograd.graph.increment_version(written)


def call(
    f: Callable[..., Any],
    operator: card.Operator,
    schema: torch.FunctionSchema,
    arguments: dict[str, Any],
) -> Any:
    """The results of `f`, in the form that `schema` gives them."""
    leaves, tree = jax.tree.flatten(arguments)
    constants = tuple(Tensor if isinstance(leaf, Tensor) else _constant(leaf) for leaf in leaves)
    result_names = tuple(result.name for result in schema.returns)
    bound = _Bound(f, operator, result_names, tree, constants)
    results = _Differentiable.apply(bound, *(leaf for leaf in leaves if isinstance(leaf, Tensor)))
    if len(schema.returns) > 1:
        return results
    return list(results) if isinstance(schema.returns[0].type, torch.ListType) else results[0]


def _constant(value: Any) -> Any:
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


@dataclass(frozen=True)
class _Bound:
    """`f` as a function from a flat list of arrays to another. Equal ones share a compilation."""

    f: Callable[..., Any]
    operator: card.Operator
    result_names: tuple[str, ...]  # A result with a name is saved for `operator.gradients`.
    tree: Any  # Of the arguments.
    constants: tuple[Any, ...]  # Its leaves, with the class `Tensor` in place of each tensor.

    def arguments(self, arrays: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(arrays)
        return self.tree.unflatten(next(remaining) if c is Tensor else c for c in self.constants)

    def array_names(self) -> list[str]:
        """For each array, the name of the argument that holds it."""
        arguments = self.tree.unflatten(self.constants)
        return [n for n, a in arguments.items() for leaf in jax.tree.leaves(a) if leaf is Tensor]

    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        result = self.f(**self.arguments(arrays))
        return tuple(result) if isinstance(result, tuple | list) else (result,)


@dataclass(frozen=True)
class _Pullback:
    """From `f`'s inputs and the gradients of its `used` results, those of the `wanted` inputs."""

    f: Callable[..., tuple[Any, ...]]
    used: tuple[int, ...]
    wanted: tuple[bool, ...]

    operator = card.Operator("")

    # Under `jit`, what the gradients do not need of the forward pass is not computed again.
    @partial(jax.jit, static_argnums=0)
    def __call__(self, *arrays: Any) -> tuple[Any, ...]:
        inputs, grads = arrays[: len(self.wanted)], list(arrays[len(self.wanted) :])

        def used_results(moving: list[Any]) -> list[Any]:
            results = self.f(*(a if m is None else m for a, m in zip(inputs, moving, strict=True)))
            return [results[i] for i in self.used]

        moving = [
            a if is_wanted else None for a, is_wanted in zip(inputs, self.wanted, strict=True)
        ]
        (gradients,) = jax.vjp(used_results, moving)[1](grads)
        return tuple(gradients)


def _on_tensors(f: Callable[..., Any], arguments: Any, index: int) -> Any:
    """`f(*arguments)`, with tensors for arrays on both sides. The results are on device `index`."""

    def tensor(result: Any) -> Any:
        is_array = isinstance(result, jax.Array)
        return _memory.on_device(torch.from_dlpack(result), index) if is_array else result

    with _in_jax():
        # Awaited here, since the caller may go on to overwrite what JAX is reading.
        return jax.tree.map(tensor, jax.block_until_ready(f(*jax.tree.map(_read, arguments))))


def _read(value: Any) -> Any:
    return _array(value) if isinstance(value, Tensor) else value


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, f: Any, *tensors: Tensor) -> tuple[Any, ...]:
        results = _on_tensors(f, tensors, tensors[0].device.index)
        ctx.f = f
        ctx.set_materialize_grads(False)
        if f.operator.differentiable == 0:
            return results
        if f.operator.differentiable is not None:
            others = results[f.operator.differentiable :]
            ctx.mark_non_differentiable(*(r for r in others if isinstance(r, Tensor)))
        if f.operator.unsaved:
            unsaved = f.operator.unsaved(**f.arguments(tensors))
            named = zip(f.array_names(), tensors, strict=True)
            tensors = tuple(t.new_zeros(()).expand_as(t) if n in unsaved else t for n, t in named)
        kept = {}
        if f.operator.gradients:
            kept = {name: r for name, r in zip(f.result_names, results, strict=True) if name}
        ctx.numbers = {name: r for name, r in kept.items() if not isinstance(r, Tensor)}
        ctx.result_names = [name for name in kept if name not in ctx.numbers]
        ctx.save_for_backward(*tensors, *(kept[name] for name in ctx.result_names))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        f, wanted = ctx.f, tuple(ctx.needs_input_grad[1:])
        if f.operator.differentiable == 0:
            raise RuntimeError(f"the derivative of {f.f.__name__} is not implemented on a card")
        saved = ctx.saved_tensors
        inputs, results = saved[: len(wanted)], saved[len(wanted) :]
        used = {i: grad for i, grad in enumerate(grads) if grad is not None}
        # Saved results are constants to autograd, so they cannot serve a second derivative.
        if used and f.operator.gradients and not torch.is_grad_enabled():
            named = f.arguments(inputs) | dict(zip(ctx.result_names, results, strict=True))
            named |= {**ctx.numbers, "grad": used[0]}
            index = inputs[0].device.index
            by_name = _on_tensors(lambda named: f.operator.gradients(**named), [named], index)
            return None, *map(by_name.get, f.array_names())
        pullback = _Pullback(f, tuple(used), wanted)
        return None, *_Differentiable.apply(pullback, *inputs, *used.values())
