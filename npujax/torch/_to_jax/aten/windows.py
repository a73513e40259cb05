"""Pooling and antialiased resizing. Each works on one of the last axes at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from npujax.torch._to_jax.aten.table import RULES, Out, is_float, wide_dtype, widened

Numbers = Sequence[int]


class _Windows(NamedTuple):
    """Along one axis, `[results, taps]` of the places that each result reads, and their weights.

    A tap that the window lacks has the weight 0, and repeats one of its places.
    """

    places: np.ndarray
    weights: np.ndarray


def _windows(places: np.ndarray, is_inside: np.ndarray, counts: Any = None) -> _Windows:
    """Each is the mean of its places, or their sum over `counts`."""
    first = np.take_along_axis(places, is_inside.argmax(1)[:, None], 1)
    counts = is_inside.sum(1, keepdims=True) if counts is None else counts
    return _Windows(np.where(is_inside, places, first).clip(0), is_inside / np.maximum(counts, 1))


def _adaptive(sizes: Numbers, counts: Numbers) -> list[_Windows]:
    def of_axis(size: int, count: int) -> _Windows:
        results = np.arange(count)[:, None]
        starts, ends = results * size // count, -(-(results + 1) * size // count)
        places = starts + np.arange((ends - starts).max(initial=1))
        return _windows(places, places < ends)

    return list(map(of_axis, sizes, counts))


def _sliding(
    sizes: Numbers,
    counts: Numbers,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    dilation: Numbers = (1,),
    divides_by: str = "inside",
) -> list[_Windows]:
    def of_axis(size: int, count: int, taps: int, step: int, pad: int, gap: int) -> _Windows:
        places = np.arange(count)[:, None] * step - pad + np.arange(taps) * gap
        with_padding = (places < size + pad).sum(1, keepdims=True)
        divisors = {"inside": None, "padded": with_padding, "one": 1}
        return _windows(places, (places >= 0) & (places < size), divisors[divides_by])

    lists = kernel, stride or kernel, padding, dilation
    return list(map(of_axis, sizes, counts, *(np.broadcast_to(n, len(sizes)) for n in lists)))


def _taps(x: jax.Array, axis: int, windows: _Windows) -> jax.Array:
    """`axis`, which is negative, becomes one for the results and then one for the taps."""
    return jnp.take(x, windows.places.astype(np.int32), axis, mode="clip")


def _weighted(x: jax.Array, all_windows: list[_Windows]) -> jax.Array:
    x = widened(x)
    for axis, windows in enumerate(all_windows, -len(all_windows)):
        weights = np.expand_dims(windows.weights, tuple(range(2, 1 - axis))).astype(x.dtype)
        x = jnp.where(weights == 0, 0, _taps(x, axis, windows) * weights).sum(axis)
    return x


def _largest(x: jax.Array, all_windows: list[_Windows]) -> tuple[jax.Array, jax.Array]:
    """The last axis goes first, so that of equal values the earliest is found."""
    sizes = x.shape[-len(all_windows) :]
    flat_places = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(sizes)
    places = jnp.broadcast_to(flat_places, x.shape)
    for axis in range(-1, -len(all_windows) - 1, -1):
        values, places = (_taps(a, axis, all_windows[axis]) for a in (x, places))
        best = jnp.argmax(values, axis, keepdims=True)
        x, places = (jnp.take_along_axis(a, best, axis).squeeze(axis) for a in (values, places))
    return x, places


def _max_pool(rank: int, out: list[Out], x: jax.Array, *options: Any) -> Any:
    return _largest(x, _sliding(x.shape[-rank:], out[0].shape[-rank:], *options[:4]))


def _adaptive_max_pool(rank: int, out: list[Out], x: jax.Array, *_: Any) -> Any:
    return _largest(x, _adaptive(x.shape[-rank:], out[0].shape[-rank:]))


def _max_pool_backward(rank: int, out: Out, grad: jax.Array, x: jax.Array, *others: Any) -> Any:
    planes, places = math.prod(x.shape[:-rank]), others[-1]
    by_plane = planes, math.prod(grad.shape[-rank:])
    sums = jnp.zeros((planes, math.prod(x.shape[-rank:])), wide_dtype(grad.dtype))
    chosen = sums.at[jnp.arange(planes)[:, None], places.reshape(by_plane)]
    return chosen.add(widened(grad).reshape(by_plane)).reshape(out.shape)


def _average_pool(
    rank: int,
    out: Out,
    x: jax.Array,
    kernel: Numbers,
    stride: Numbers = (),
    padding: Numbers = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> jax.Array:
    divides_by = "one" if divisor else "padded" if counts_padding else "inside"
    sizes, counts = x.shape[-rank:], out.shape[-rank:]
    windows = _sliding(sizes, counts, kernel, stride, padding, divides_by=divides_by)
    if is_float(x.dtype):
        return _weighted(x, windows) / (divisor or 1)
    # The mean of integers is cut towards zero, so a whole one must not fall just short.
    return jnp.round(_weighted(x.astype(float), windows) / (divisor or 1), 6)


def _adaptive_average_pool(rank: int, out: Out, x: jax.Array, *_: Any) -> jax.Array:
    return _weighted(x, _adaptive(x.shape[-rank:], out.shape[-rank:]))


def _antialiased(name: str, out: Out, x: jax.Array, _: Any, aligns: bool, *scales: Any) -> Any:
    """PyTorch gives the weights of an axis, as what it makes of an identity matrix."""

    def of_axis(size: int, count: int, scale: float | None) -> _Windows:
        identity = torch.eye(size, dtype=torch.float64, device="cpu")[None, None]
        resized = getattr(torch.ops.aten, name)(identity, [size, count], aligns, None, scale)
        matrix = resized[0, 0].numpy().T
        taps = np.count_nonzero(matrix, 1).max()
        places = np.argsort(matrix == 0, 1, kind="stable")[:, :taps]
        return _Windows(places, np.take_along_axis(matrix, places, 1))

    return _weighted(x, list(map(of_axis, x.shape[-2:], out.shape[-2:], (*scales, None, None))))


def _transposed(forward: Callable[..., Any], out: Out, grad: Any, _: Any, *options: Any) -> Any:
    """The backward operator of a linear one. One more argument comes before their `options`."""
    grad = widened(grad)
    _, pull = jax.vjp(
        lambda x: forward(Out(grad.shape, grad.dtype), x, *options),
        jnp.zeros_like(grad, shape=out.shape),
    )
    return pull(grad)[0]


for _rank in (2, 3):
    RULES[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    RULES[f"adaptive_max_pool{_rank}d"] = partial(_adaptive_max_pool, _rank)
    for _name in (f"max_pool{_rank}d_with_indices", f"adaptive_max_pool{_rank}d"):
        RULES[f"{_name}_backward"] = partial(_max_pool_backward, _rank)
    for _name, _pool in ("avg", _average_pool), ("_adaptive_avg", _adaptive_average_pool):
        RULES[f"{_name}_pool{_rank}d"] = partial(_pool, _rank)
        RULES[f"{_name}_pool{_rank}d_backward"] = partial(_transposed, partial(_pool, _rank))

for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    RULES[f"{_name}.default"] = partial(_antialiased, _name)
    RULES[f"{_name}_backward"] = partial(_transposed, partial(_antialiased, _name))
