"""The passes of cross-entropy over the logits, in plain JAX. They compute in `weight`'s dtype.

The logits may be those of only some of the classes. A label of -1 marks a row that does not count,
and a label past the last of these classes marks one whose class is among the others.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.bits import on_bits
from npujax._core.sharding import broadcast_param_like, gradient_of


class Sums(NamedTuple):
    """What the loss needs of a row, where `shifted = logits - largest`. All are 0 if it is ignored.

    The loss does not depend on `largest`, so its derivatives take that for a constant.
    """

    largest: jax.Array  # At least the lowest finite number.
    total: jax.Array  # sum(exp(shifted))
    of_label: jax.Array  # shifted[label], or 0 if the label is elsewhere.
    weighted: jax.Array  # sum(weight * shifted), which label smoothing needs.


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # Unlike a gather, this works on classes that are split over devices.
    classes = broadcast_param_like(jnp.arange(logits.shape[-1], dtype=jnp.int32), logits)
    return classes == labels[..., None]


def _shifted(logits: jax.Array, labels: jax.Array, largest: jax.Array) -> jax.Array:
    """It is 0 in a row that does not count, which may hold NaN."""
    shifted = logits.astype(largest.dtype) - lax.stop_gradient(largest)[..., None]
    return jnp.where(labels[..., None] >= 0, shifted, 0)


def cross_entropy_forward(logits: jax.Array, labels: jax.Array, weight: jax.Array) -> Sums:
    wide = lax.stop_gradient(logits).astype(weight.dtype)
    largest = jnp.max(wide, -1, initial=jnp.finfo(weight.dtype).min)
    shifted = _shifted(logits, labels, largest)
    return Sums(
        largest=jnp.where(labels >= 0, largest, 0),
        total=jnp.where(labels >= 0, jnp.sum(jnp.exp(shifted), -1), 0),
        of_label=jnp.sum(jnp.where(_is_label(logits, labels), shifted, 0), -1),
        weighted=jnp.sum(shifted * broadcast_param_like(weight, shifted), -1),
    )


def cross_entropy_backward(
    logits: jax.Array, labels: jax.Array, weight: jax.Array, largest: jax.Array, grads: Sums
) -> jax.Array:
    dlogits = jnp.exp(_shifted(logits, labels, largest)) * grads.total[..., None]
    dlogits += grads.weighted[..., None] * broadcast_param_like(weight, logits)
    dlogits += jnp.where(_is_label(logits, labels), grads.of_label[..., None], 0)
    return jnp.where(labels[..., None] >= 0, dlogits, 0).astype(logits.dtype)


def weight_gradient(
    logits: jax.Array, labels: jax.Array, weight: jax.Array, largest: jax.Array, grads: Sums
) -> jax.Array:
    shifted, dweighted = _shifted(logits, labels, largest), grads.weighted[..., None]
    is_harmless = (dweighted == 0) & jnp.isinf(shifted)
    return gradient_of(weight, dweighted * jnp.where(is_harmless, 0, shifted))


def with_rows(array: jax.Array, rows: jax.Array, first: jax.Array) -> jax.Array:
    """For `linear_cross_entropy`, which writes the weight's gradient a block at a time."""

    def write(first: jax.Array, array: jax.Array, rows: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(array, rows, first, 0)

    return on_bits(write, first, array, rows)
