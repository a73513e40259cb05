"""Convolutions, and their gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core.products import resolve_precision
from npujax.torch._to_jax.aten.table import Out, rule, wide_dtype, widened

# XLA's CPU code takes a hundred times too long over a convolution with many groups. So there it is
# written out, by its taps or by its groups, if those are no more than this.
_MOST_TERMS = 81


class _Geometry(NamedTuple):
    """By axis. `spacing` spreads the input, and `dilation` the weight."""

    stride: list[int]
    padding: list[tuple[int, int]]
    spacing: list[int]
    dilation: list[int]


def _whole(geometry: _Geometry, groups: int, dtype: Any, x: jax.Array, weight: jax.Array) -> Any:
    options: dict[str, Any] = {
        "precision": resolve_precision(None),
        "preferred_element_type": dtype,
    }
    return lax.conv_general_dilated(x, weight, *geometry, feature_group_count=groups, **options)


def _by_groups(
    geometry: _Geometry, groups: int, dtype: Any, x: jax.Array, weight: jax.Array
) -> Any:
    parts = zip(jnp.split(x, groups, 1), jnp.split(weight, groups), strict=True)
    return jnp.concatenate([_whole(geometry, 1, dtype, *part) for part in parts], 1)


def _by_taps(geometry: _Geometry, groups: int, dtype: Any, x: jax.Array, weight: jax.Array) -> Any:
    """For a weight that has one input channel in each group."""
    x, weight = jnp.repeat(widened(x), len(weight) // groups, 1), widened(weight)
    widths = [
        (*pair, gap - 1) for pair, gap in zip(geometry.padding, geometry.spacing, strict=True)
    ]
    padded = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *widths])
    taps = weight.shape[2:]
    reach = np.multiply(geometry.dilation, np.subtract(taps, 1))

    def term(tap: tuple[int, ...]) -> jax.Array:
        first = np.multiply(tap, geometry.dilation)
        last = first + padded.shape[2:] - reach
        bounds = [0, 0, *first.tolist()], [*x.shape[:2], *last.tolist()], [1, 1, *geometry.stride]
        return lax.slice(padded, *bounds) * weight[:, 0, *tap].reshape(-1, *[1] * len(taps))

    return jnp.asarray(sum(map(term, np.ndindex(taps)))).astype(dtype)


def _convolve(
    x: jax.Array,
    weight: jax.Array,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: Any,
    dtype: Any,
) -> jax.Array:
    """One number in a list stands for every axis."""
    rank = x.ndim - 2
    lists = stride, padding, dilation, output_padding
    steps, before, gaps, extra = (np.broadcast_to(numbers, rank) for numbers in lists)
    after, spacing = before, np.ones(rank, int)
    if transposed:  # It is a convolution of the spread input with the mirrored weight.
        before = gaps * np.subtract(weight.shape[2:], 1) - before
        after = before + extra
        spacing, steps = steps, spacing
        in_groups = weight.reshape(groups, -1, *weight.shape[1:])
        weight = jnp.flip(lax.collapse(in_groups.swapaxes(1, 2), 0, 2), range(2, x.ndim))
    pairs = list(zip(before.tolist(), after.tolist(), strict=True))
    settings = _Geometry(steps.tolist(), pairs, spacing.tolist(), gaps.tolist()), groups, dtype

    whole = partial(_whole, *settings)
    if groups > 1 and weight.shape[1] == 1 and math.prod(weight.shape[2:]) <= _MOST_TERMS:
        return lax.platform_dependent(x, weight, cpu=partial(_by_taps, *settings), default=whole)
    if 1 < groups <= _MOST_TERMS:
        return lax.platform_dependent(x, weight, cpu=partial(_by_groups, *settings), default=whole)
    return whole(x, weight)


@rule("convolution", "_convolution")
def _convolution(out: Out, x: jax.Array, weight: jax.Array, bias: Any, *options: Any) -> jax.Array:
    y = _convolve(x, weight, *options, dtype=wide_dtype(out.dtype))
    return y if bias is None else y + widened(bias).reshape(-1, *[1] * (x.ndim - 2))


@rule("convolution_backward")
def _convolution_backward(
    out: list[Out], grad: jax.Array, x: jax.Array, weight: jax.Array, _: Any, *options: Any
) -> Any:
    _, pull = jax.vjp(lambda x, w: _convolve(x, w, *options, dtype=grad.dtype), x, weight)
    return *pull(grad), widened(grad).sum((0, *range(2, grad.ndim)))
