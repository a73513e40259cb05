"""`cross_entropy`, as PyTorch defines it."""

import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.sharding import automatically_sharded, spec_of, vary_alike
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.loss import formula, passes
from npujax._ops.loss.formula import Losses


@takes_wrapped_arrays
def cross_entropy(
    logits: Array,
    labels: Indices,
    *,
    weight: Array | None = None,
    ignore_index: int = -100,
    label_smoothing: Number = 0.0,
    reduction: str = "none",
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

    Returns:
        The `[...]` losses, or one number, in at least float32.

    Raises:
        IndexError: A concrete label is outside `[0, C)`, and is not `ignore_index`.
        ValueError: The shapes do not fit one another, or the reduction is another.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> with jnp.printoptions(precision=3):
        ...     print(cross_entropy(jnp.log(jnp.array([[1.0, 3.0], [1.0, 1.0]])), [1, -100]))
        [0.288 0.   ]
    """
    names = "logits", "labels"
    return jitted_cross_entropy(
        *checked(names, logits, labels, weight, ignore_index, label_smoothing, reduction)
    )


def checked(
    names: tuple[str, str],
    logits: Array,
    labels: Indices,
    weight: Array | None,
    ignore_index: int,
    label_smoothing: Number,
    reduction: str,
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
    smoothing = checks.number("label_smoothing", label_smoothing)
    if not checks.is_traced(smoothing) and not 0 <= float(smoothing) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    ignore_index, classes = checks.whole("ignore_index", ignore_index), logits.shape[-1]
    if not checks.is_traced(labels) and checks.is_static(classes):
        host = np.asarray(labels)
        outside = host[((host < 0) | (host >= classes)) & (host != ignore_index)]
        if outside.size:
            raise IndexError(
                f"{labels_name} holds {outside[0]}, which is neither one of the {classes} classes"
                f" of {logits_name} nor the ignore_index, {ignore_index}"
            )
    return (
        logits,
        checks.as_int32(labels),
        weight,
        np.int32(min(max(ignore_index, -(2**31)), 2**31 - 1)),
        checks.narrow(smoothing, checks.compute_dtype(logits, weight)),
        checks.choice("reduction", reduction, "none", "sum", "mean"),
    )


@partial(jax.jit, static_argnums=5)
def jitted_cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    weight: jax.Array | None,
    ignore_index: jax.Array,
    smoothing: jax.Array,
    reduction: str,
) -> jax.Array:
    classes, dtype = logits.shape[-1], smoothing.dtype
    is_ignored = labels == ignore_index
    is_class = (labels >= 0) & (labels < classes)
    labels = jnp.where(is_class & ~is_ignored, labels, -1)
    if weight is None or classes == 0:
        weight, label_weight = jnp.ones(classes, dtype), jnp.ones_like(labels, dtype)
    else:
        weight, spec = weight.astype(dtype), PartitionSpec(*spec_of(labels))
        label_weight = automatically_sharded(operator.getitem, spec, weight, labels)
    label_weight = jnp.where(labels >= 0, label_weight, 0)

    of_label, of_all = _losses(*vary_alike((logits, labels, weight)))
    # Without smoothing, a logit of -inf off the label must not give 0 * inf.
    of_all = jnp.where((smoothing == 0) & ~jnp.isfinite(of_all), 0, of_all)
    share = smoothing / jnp.maximum(jnp.asarray(classes, dtype), 1)
    loss = (1 - smoothing) * label_weight * of_label + share * of_all
    loss = jnp.where(is_class | is_ignored, loss, jnp.nan)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / label_weight.sum()


@jax.custom_vjp
def _losses(logits: jax.Array, labels: jax.Array, weight: jax.Array) -> Losses:
    return passes.forward(logits, labels, weight)[0]


def _losses_and_save(logits: jax.Array, labels: jax.Array, weight: jax.Array) -> tuple[Losses, Any]:
    losses, normalizer = passes.forward(logits, labels, weight)
    return losses, (logits, labels, weight, normalizer)


def _pullback(saved: Any, grads: Losses) -> tuple[jax.Array, None, jax.Array]:
    logits, labels, weight, normalizer = saved
    dlogits = passes.backward(logits, labels, weight, normalizer, grads)
    return dlogits, None, formula.weight_gradient(logits, labels, weight, normalizer, grads)


_losses.defvjp(_losses_and_save, _pullback)
