"""To and from the arrays of a `QuantizedWeight`, in plain JAX. The last axis has the inputs."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._core import checks
from npujax._core.bits import take_rows
from npujax._core.spoiling import spoiled

# A group's value of the largest magnitude is tried at the negative of each of these, since the
# negative integers reach one further. Past that it is clamped, and the others get finer steps.
_TARGETS = {4: np.arange(6.5, 9.6, 0.25), 8: np.arange(124, 129)}
# That value's squared error counts so many times. A model depends most on its largest weights, and
# with a plain sum of squares SmolLM2 does worse than with no search at all.
_IMPORTANCE_OF_EXTREME = 5
_BLOCK_VALUES = 2**18  # So many are searched at a time, and stay in a CPU's cache.


class Layout(NamedTuple):
    bits: int
    group_size: int
    inputs: int


def dequantize(values: jax.Array, scales: jax.Array, layout: Layout) -> jax.Array:
    """In float32, which holds each product exactly."""
    if layout.bits == 4:
        halves = jnp.stack([(values << 4) >> 4, values >> 4], -1)
        values = lax.collapse(halves, -2)[..., : layout.inputs]
    groups = _in_groups(values, layout).astype(jnp.float32) * scales.astype(jnp.float32)[..., None]
    return lax.collapse(groups, -2)[..., : layout.inputs]


def quantize(weight: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    """The values and the scales."""
    *leading, inputs = weight.shape
    count = math.prod(leading)
    if not checks.is_static(count) or weight.size <= _BLOCK_VALUES:
        return _quantize_rows(weight, layout)
    rows = weight.reshape(count, inputs)

    def of_a_row(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _quantize_rows(take_rows(rows, number), layout)

    block_rows = max(_BLOCK_VALUES // inputs, 1)
    values, scales = lax.map(of_a_row, jnp.arange(count), batch_size=block_rows)
    return values.reshape(*leading, -1), scales.reshape(*leading, -1)


def _in_groups(array: jax.Array, layout: Layout) -> jax.Array:
    """`[..., groups, size]`, padded with zeros."""
    count, size = -(-layout.inputs // layout.group_size), min(layout.group_size, layout.inputs)
    return _padded(array, count * size).reshape(*array.shape[:-1], count, size)


def _padded(array: jax.Array, length: int) -> jax.Array:
    return jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, length - array.shape[-1])])


def _quantize_rows(rows: jax.Array, layout: Layout) -> tuple[jax.Array, jax.Array]:
    groups = _in_groups(rows.astype(jnp.float32), layout)
    scales = _best_scales(groups, layout.bits)
    integers = _integers(groups, scales, layout.bits).astype(jnp.int8)
    values = lax.collapse(integers, -2)[..., : layout.inputs]
    if layout.bits == 4:
        values = _padded(values, layout.inputs + layout.inputs % 2)
        values = (values[..., 0::2] & 0xF) | (values[..., 1::2] << 4)
    return values, spoiled(scales, ~jnp.isfinite(groups).all(-1)).astype(jnp.bfloat16)


def _integers(groups: jax.Array, scales: jax.Array, bits: int) -> jax.Array:
    inverses = jnp.where(scales == 0, 0, 1 / scales)
    return jnp.rint(groups * inverses[..., None]).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _best_scales(groups: jax.Array, bits: int) -> jax.Array:
    """In float32, but exact in bfloat16."""
    highest, lowest = groups.max(-1, initial=0), groups.min(-1, initial=0)
    extreme = jnp.where(highest > -lowest, highest, lowest)
    # The search is in units of that value, so that no square overflows.
    unit = jnp.where(extreme == 0, 1, extreme)
    relative = groups / unit[..., None]
    is_extreme = groups == extreme[..., None]
    importance = jnp.where(is_extreme, np.float32(_IMPORTANCE_OF_EXTREME), np.float32(1))
    stored = partial(lax.reduce_precision, exponent_bits=8, mantissa_bits=7)

    def better(best: tuple[jax.Array, jax.Array], scales: jax.Array) -> tuple[jax.Array, jax.Array]:
        best_scales, least_error = best
        steps = scales / unit
        restored = _integers(relative, steps, bits) * steps[..., None]
        error = (importance * jnp.square(restored - relative)).sum(-1)
        is_better = error < least_error
        return jnp.where(is_better, scales, best_scales), jnp.minimum(error, least_error)

    def try_target(best: tuple[jax.Array, jax.Array], target: jax.Array) -> tuple:
        return better(best, stored(-extreme / target)), None

    nothing = jnp.zeros_like(extreme), jnp.full_like(extreme, jnp.inf)
    best, _ = lax.scan(try_target, nothing, jnp.asarray(_TARGETS[bits], jnp.float32))

    # Last comes the scale that fits the winner's integers best, by least squares.
    integers = _integers(groups, best[0], bits)
    weighted = importance * integers
    fitted = (weighted * relative).sum(-1) / jnp.maximum((weighted * integers).sum(-1), 1)
    scales, _ = better(best, stored(fitted * unit))
    return scales
