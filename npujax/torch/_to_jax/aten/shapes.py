"""Operators that make, copy, join or pad arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from npujax.torch._to_jax.aten.table import RULES, Out, cast, rule
from npujax.torch._to_jax.aten.views import write_sliced


@rule("clone", "_to_copy", "lift_fresh_copy", "_lazy_clone", "_pin_memory")
def _copy_of(out: Out, x: jax.Array, *_: Any, **options: Any) -> jax.Array:
    return x


@rule("copy")
def _copy(out: Out, target: jax.Array, source: Any, non_blocking: bool = False) -> jax.Array:
    source = cast(source, out.dtype)
    extra_axes = max(source.ndim - len(out.shape), 0)
    return jnp.broadcast_to(source.reshape(source.shape[extra_axes:]), out.shape)


# What PyTorch leaves unwritten is zero here.
@rule("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
@rule("zero", "zeros", "zeros_like", "new_zeros", "_efficientzerotensor")
def _zeros(out: Out, *_: Any, **options: Any) -> jax.Array:
    return jnp.zeros(out.shape, out.dtype)


@rule("ones", "ones_like", "new_ones")
def _ones(out: Out, *_: Any, **options: Any) -> jax.Array:
    return jnp.ones(out.shape, out.dtype)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(out: Out, *arguments: Any, **options: Any) -> jax.Array:
    """Each of these has the value last."""
    return jnp.broadcast_to(cast(arguments[-1], out.dtype), out.shape)


@rule("arange")
def _arange(out: Out, *numbers: Any, **options: Any) -> Any:
    start = numbers[0] if len(numbers) > 1 else 0
    step = numbers[2] if len(numbers) > 2 else 1
    (count,) = out.shape
    if all(isinstance(number, int) for number in numbers) and out.dtype.kind in "iu":
        return cast(start, out.dtype) + cast(step, out.dtype) * jnp.arange(count, dtype=out.dtype)
    return start + step * np.arange(count)  # In float64, as PyTorch computes it.


def _from_pytorch(name: str) -> Any:
    """For an operator that makes a short table from a few numbers."""

    def table(out: Out, *arguments: Any, **options: Any) -> np.ndarray:
        return getattr(torch, name)(*arguments, dtype=torch.float64, device="cpu").numpy()

    return table


_WINDOWS = "bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"
RULES |= {name: _from_pytorch(name) for name in _WINDOWS}
RULES["fft_fftfreq"] = lambda out, count, d=1.0, **options: np.fft.fftfreq(count, d)
RULES["fft_rfftfreq"] = lambda out, count, d=1.0, **options: np.fft.rfftfreq(count, d)


@rule("cat")
def _cat(out: Out, parts: Sequence[jax.Array], dim: int = 0) -> jax.Array:
    """PyTorch skips a part of shape `(0,)`, whatever the rank of the others."""
    parts = [cast(part, out.dtype) for part in parts if part.shape != (0,)]
    return jnp.concatenate(parts, dim) if parts else _zeros(out)


@rule("stack")
def _stack(out: Out, parts: Sequence[jax.Array], dim: int = 0) -> jax.Array:
    return jnp.stack([cast(part, out.dtype) for part in parts], dim)


@rule("repeat")
def _repeat(out: Out, x: jax.Array, times: Sequence[int]) -> jax.Array:
    return jnp.tile(x, times)


@rule("flip")
def _flip(out: Out, x: jax.Array, dims: Sequence[int]) -> jax.Array:
    return jnp.flip(x, dims) if x.ndim else x


@rule("roll")
def _roll(out: Out, x: jax.Array, shifts: Sequence[int], dims: Sequence[int] = ()) -> jax.Array:
    return jnp.roll(x, shifts, dims or None) if x.ndim else x


@rule("tril")
def _tril(out: Out, x: jax.Array, diagonal: int = 0) -> jax.Array:
    return jnp.tril(x, diagonal)


@rule("triu")
def _triu(out: Out, x: jax.Array, diagonal: int = 0) -> jax.Array:
    return jnp.triu(x, diagonal)


@rule("constant_pad_nd")
def _pad(out: Out, x: jax.Array, pad: Sequence[int], value: Any = 0) -> jax.Array:
    """The pairs of `pad` start at the last axis."""
    widths = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    unpadded = [(0, 0, 0)] * (x.ndim - len(widths))
    return lax.pad(x, cast(value, x.dtype), unpadded + widths[::-1])


@rule("slice_backward")
def _slice_backward(
    out: Out, grad: jax.Array, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> jax.Array:
    """As a padding, which XLA fuses with its neighbours."""
    if isinstance(start, jax.Array):
        return write_sliced(out, _zeros(out), grad, dim, start)
    places = range(sizes[dim])[start:end:step]
    if not places:
        return _zeros(out)
    widths = [(0, 0, 0)] * grad.ndim
    widths[dim] = places[0], sizes[dim] - 1 - places[-1], step - 1
    return lax.pad(grad, np.zeros((), grad.dtype), widths)
