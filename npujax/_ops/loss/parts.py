"""Joins the `Sums` of several runs of classes, and turns the whole's into losses.

A run is a block of `linear_cross_entropy`, or what one device holds.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core.sharding import vary_as
from npujax._ops.loss.formula import Sums


class ClassRun(NamedTuple):
    """Consecutive classes."""

    first: Any
    size: Any

    def holds(self, labels: jax.Array) -> jax.Array:
        return (labels >= self.first) & (labels - self.first < self.size)

    def own_numbers(self, labels: jax.Array) -> jax.Array:
        """The labels as the passes take them for these classes."""
        elsewhere = jnp.where(labels < 0, -1, jnp.asarray(self.size, jnp.int32))
        return jnp.where(self.holds(labels), labels - self.first, elsewhere)


class Options(NamedTuple):
    """What is static in a loss."""

    reduction: str
    axes: tuple[Hashable, ...]  # The mesh axes over which the classes are split.

    def run_on_this_device(self, size: Any) -> ClassRun:
        return ClassRun(lax.axis_index(self.axes) * size if self.axes else 0, size)

    def all_classes(self, size: Any) -> Any:
        return size * lax.axis_size(self.axes) if self.axes else size


def measured_from(
    largest: jax.Array, sums: Sums, holds_label: jax.Array, total_weight: Any
) -> Sums:
    """A run's sums with another `largest`. Runs that have the same one add up."""
    gap = lax.stop_gradient(sums.largest - largest)
    return Sums(
        largest=largest,
        total=sums.total * jnp.exp(gap),
        of_label=sums.of_label + jnp.where(holds_label, gap, 0),
        weighted=sums.weighted + gap * jnp.asarray(total_weight, gap.dtype),
    )


def counted_labels(labels: jax.Array, ignore_index: jax.Array, classes: Any) -> jax.Array:
    """With -1 for a row that is ignored, or whose label is no class."""
    return jnp.where(ClassRun(0, classes).holds(labels) & (labels != ignore_index), labels, -1)


class Weights(NamedTuple):
    of_label: jax.Array  # For each row. It is 0 where this device does not hold the label's class.
    total: jax.Array  # Of this device's classes.


def loss_from(
    sums: Sums,
    weights: Weights,
    run: ClassRun,
    labels: jax.Array,
    ignore_index: jax.Array,
    smoothing: jax.Array,
    options: Options,
) -> jax.Array:
    """From the sums over this device's `run` of classes, the whole loss."""
    classes = options.all_classes(run.size)
    counts = counted_labels(labels, ignore_index, classes) >= 0
    if options.axes:
        largest = lax.pmax(lax.stop_gradient(sums.largest), options.axes)
        own = measured_from(largest, sums, run.holds(labels), weights.total)
        # Ones for weights do not differ between devices, and are still to be added up.
        own_weights = jax.tree.map(lambda array: vary_as(array, own.total), weights)
        weights = lax.psum(own_weights, options.axes)
        sums = Sums(largest, *lax.psum(own[1:], options.axes))

    log_total = jnp.log(jnp.where(counts, sums.total, 1))
    of_label = log_total - sums.of_label
    of_all = log_total * weights.total - sums.weighted
    # Without smoothing, a logit of -inf off the label must not give 0 * inf.
    of_all = jnp.where((smoothing == 0) & ~jnp.isfinite(of_all), 0, of_all)
    share = smoothing / jnp.maximum(jnp.asarray(classes, smoothing.dtype), 1)
    loss = (1 - smoothing) * weights.of_label * of_label + share * of_all
    loss = jnp.where(counts | (labels == ignore_index), loss, jnp.nan)
    if options.reduction == "none":
        return loss
    return loss.sum() if options.reduction == "sum" else loss.sum() / weights.of_label.sum()
