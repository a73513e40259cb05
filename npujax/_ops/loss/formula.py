"""The passes of cross-entropy over the logits, in plain JAX. They compute in `weight`'s dtype.

A label of -1 marks a row that does not count.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.sharding import broadcast_param_like, gradient_of


class Losses(NamedTuple):
    """The two terms of each row's loss."""

    of_label: jax.Array  # -log_prob[label]
    of_all: jax.Array  # -sum(weight * log_prob), which label smoothing mixes in.


class Normalizer(NamedTuple):
    """`log_prob = (logits - largest) - log_sum`. Added up, the two would lose the second."""

    largest: jax.Array
    log_sum: jax.Array


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    # Unlike a gather, this works on classes that are split over devices.
    classes = broadcast_param_like(jnp.arange(logits.shape[-1], dtype=jnp.int32), logits)
    return classes == labels[..., None]


def log_probabilities(logits: jax.Array, normalizer: Normalizer) -> jax.Array:
    largest, log_sum = normalizer
    return (logits.astype(largest.dtype) - largest[..., None]) - log_sum[..., None]


def cross_entropy_forward(
    logits: jax.Array, labels: jax.Array, weight: jax.Array
) -> tuple[Losses, Normalizer]:
    wide = logits.astype(weight.dtype)
    largest = lax.stop_gradient(jnp.max(wide, -1, initial=-jnp.inf))
    shifted = wide - largest[..., None]
    log_sum = jnp.log(jnp.sum(jnp.exp(shifted), -1))
    of_label = log_sum - jnp.sum(jnp.where(_is_label(logits, labels), shifted, 0), -1)
    of_all = log_sum * weight.sum() - jnp.sum(shifted * broadcast_param_like(weight, wide), -1)
    losses = Losses(*(jnp.where(labels >= 0, loss, 0) for loss in (of_label, of_all)))
    return losses, Normalizer(largest, log_sum)


def cross_entropy_backward(
    logits: jax.Array, labels: jax.Array, weight: jax.Array, normalizer: Normalizer, grads: Losses
) -> jax.Array:
    probabilities = jnp.exp(log_probabilities(logits, normalizer))
    dlog_sum = grads.of_label + grads.of_all * weight.sum()
    dlogits = probabilities * dlog_sum[..., None]
    dlogits -= grads.of_all[..., None] * broadcast_param_like(weight, logits)
    dlogits -= jnp.where(_is_label(logits, labels), grads.of_label[..., None], 0)
    return jnp.where(labels[..., None] >= 0, dlogits, 0).astype(logits.dtype)


def weight_gradient(
    logits: jax.Array, labels: jax.Array, weight: jax.Array, normalizer: Normalizer, grads: Losses
) -> jax.Array:
    log_prob, dof_all = log_probabilities(logits, normalizer), grads.of_all[..., None]
    is_harmless = (dof_all == 0) & jnp.isinf(log_prob)
    counts = (labels[..., None] >= 0) & ~is_harmless
    return gradient_of(weight, -dof_all * jnp.where(counts, log_prob, 0))
