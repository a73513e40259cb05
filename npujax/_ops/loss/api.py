"""`cross_entropy`, as PyTorch defines it."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.loss import formula, passes
from npujax._ops.loss.formula import Sums
from npujax._ops.loss.parts import Options, Weights, counted_labels, loss_from


@takes_wrapped_arrays
def cross_entropy(
    logits: Array,
    labels: Indices,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: Number = 0.0,
    reduction: str = "none",
    axis_name: Hashable | None = None,
) -> jax.Array:
    """PyTorch's cross-entropy of logits and integer labels.

        log_prob = log_softmax(logits)
        loss     = -(1 - e) * weight[y] * log_prob[y] - e / C * sum(weight * log_prob)

    Args:
        logits: `[..., C]`. Without smoothing, `-inf` off the label is harmless.
        labels: The `[...]` integers `y`. A traced one out of range gives a NaN loss.
        weight: `[C]`. None means ones.
        ignore_index: A label that gives 0 and no gradient, whatever its logits hold. It is static.
        label_smoothing: `e`.
        reduction: "none", "sum" or "mean". The mean divides the sum by that of `weight[y]` for the
            labels that count, and is NaN if there are none.
        axis_name: Inside `shard_map`, the mesh axis over which the classes of `logits` and `weight`
            are split, in equal runs. Labels keep their numbers among all the classes, and every
            device gets the whole loss.

    Returns:
        The `[...]` losses, or one number, in at least float32.

    Raises:
        IndexError: A concrete label is outside `[0, C)`, and is not `ignore_index`.
        ValueError: The shapes do not fit one another, or an option is out of range.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> with jnp.printoptions(precision=3):
        ...     print(cross_entropy(jnp.log(jnp.array([[1.0, 3.0], [1.0, 1.0]])), [1, -100]))
        [0.288 0.   ]
    """
    names = "logits", "labels"
    options = ignore_index, label_smoothing, reduction, axis_name
    return jitted_cross_entropy(*checked(names, logits, labels, weight, *options))


def checked(
    names: tuple[str, str],
    logits: Array,
    labels: Indices,
    weight: Array | None,
    ignore_index: int,
    label_smoothing: Number,
    reduction: str,
    axis_name: Hashable | None = None,
) -> tuple:
    """The arguments of `jitted_cross_entropy`. `names` are the caller's for the first two."""
    logits_name, labels_name = names
    checks.floats(**{logits_name: logits})
    checks.rank(logits_name, logits, "...", "C")
    labels = checks.integers(labels_name, labels)
    checks.shape(labels_name, labels, logits.shape[:-1], "", **{logits_name: logits})
    if weight is not None:
        checks.floats(weight=weight)
        checks.shape("weight", weight, logits.shape[-1:], "[C]", **{logits_name: logits})
    options = checked_options(reduction, axis_name)
    classes = options.all_classes(logits.shape[-1])
    labels, ignored = checked_labels(labels_name, labels, ignore_index, classes, logits_name)
    smoothing = checked_smoothing(label_smoothing, checks.compute_dtype(logits, weight))
    return logits, labels, weight, ignored, smoothing, options


def checked_options(reduction: Any, axis_name: Any) -> Options:
    axes = checks.mesh_axes(axis_name)
    try:
        for axis in axes:
            lax.axis_size(axis)
    except NameError:
        raise ValueError(
            f"axis_name must name an axis of an enclosing shard_map, got {axis_name!r}"
        ) from None
    return Options(checks.choice("reduction", reduction, "none", "sum", "mean"), axes)


def checked_labels(
    name: str, labels: Array, ignore_index: Any, classes: Any, of: str
) -> tuple[Array, np.int32]:
    """The labels and `ignore_index`, as int32. `of` names the array that has the classes."""
    ignore_index = checks.whole("ignore_index", ignore_index)
    if not checks.is_traced(labels) and checks.is_static(classes):
        host = np.asarray(labels)
        outside = host[((host < 0) | (host >= classes)) & (host != ignore_index)]
        if outside.size:
            raise IndexError(
                f"{name} holds {outside[0]}, which is neither one of the {classes} classes"
                f" of {of} nor the ignore_index, {ignore_index}"
            )
    return checks.as_int32(labels), np.int32(min(max(ignore_index, -(2**31)), 2**31 - 1))


def checked_smoothing(label_smoothing: Any, dtype: np.dtype) -> Any:
    smoothing = checks.number("label_smoothing", label_smoothing)
    rule = "label_smoothing must be from 0 to 1"
    return checks.narrow(checks.require(smoothing, lambda e: (e >= 0) & (e <= 1), rule), dtype)


@partial(jax.jit, static_argnums=5)
def jitted_cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    weight: jax.Array | None,
    ignore_index: jax.Array,
    smoothing: jax.Array,
    options: Options,
) -> jax.Array:
    classes, dtype = logits.shape[-1], smoothing.dtype
    run = options.run_on_this_device(classes)
    counted = counted_labels(labels, ignore_index, options.all_classes(classes))
    own_labels = run.own_numbers(counted)
    if weight is None or classes == 0:
        weight, label_weight = jnp.ones(classes, dtype), jnp.ones_like(labels, dtype)
    else:
        weight, spec = weight.astype(dtype), PartitionSpec(*spec_of(labels))
        label_weight = automatically_sharded(operator.getitem, spec, weight, own_labels)
    weights = Weights(jnp.where(run.holds(counted), label_weight, 0), weight.sum())
    sums = _sums(*vary_alike((logits, own_labels, weight)))
    return loss_from(sums, weights, run, labels, ignore_index, smoothing, options)


def _sums_and_save(logits: jax.Array, labels: jax.Array, weight: jax.Array) -> tuple[Sums, Any]:
    sums = passes.forward(logits, labels, weight)
    return sums, (logits, labels, weight, sums.largest)


def _pullback(saved: Any, grads: Sums) -> tuple[jax.Array, None, jax.Array]:
    logits, labels, weight, largest = saved
    dlogits = passes.backward(logits, labels, weight, largest, grads)
    return dlogits, None, formula.weight_gradient(logits, labels, weight, largest, grads)


_sums = with_gradient_rule(passes.forward, _sums_and_save, _pullback)
