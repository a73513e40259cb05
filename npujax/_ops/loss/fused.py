"""`linear_cross_entropy`: a model's head and its loss in one operator."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array, Indices, Number
from npujax._core.products import resolve_precision
from npujax._core.sharding import automatically_sharded, spec_of
from npujax._core.soft_cap import checked_cap
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.parameters import with_shared_parameters
from npujax._ops.loss import api
from npujax._ops.loss.blocks import Head, sums_by_blocks
from npujax._ops.loss.formula import Sums
from npujax._ops.loss.parts import Options, Weights, counted_labels, loss_from
from npujax._ops.matmul.linear import check_inputs


@takes_wrapped_arrays
def linear_cross_entropy(
    x: Array,
    weight: Array,
    labels: Indices,
    *,
    ignore_index: int = -100,
    label_smoothing: Number = 0.0,
    logits_soft_cap: float | None = None,
    reduction: str = "none",
    axis_name: Hashable | None = None,
) -> jax.Array:
    """`cross_entropy(linear(x, weight), labels)`, without ever holding all the logits.

    It computes them for a block of classes at a time, in at least float32, and computes them again
    for the gradient. So it does four matrix products where the two operators do three. The logits'
    gradient is rounded to `x`'s dtype, as it is there. The other arguments are those of
    `npujax.cross_entropy`.

    Args:
        x: `[..., H]`. A row whose label is ignored may hold NaN.
        weight: `[V, H]`, with a row for each class, in `x`'s dtype.
        labels: `[...]` integers. A traced one out of range gives a NaN loss.
        logits_soft_cap: A static `cap`. Each logit `s` becomes `cap * tanh(s / cap)`.
        axis_name: Inside `shard_map`, the mesh axis over which the rows of `weight` are split, in
            equal runs. Labels keep their numbers among all the classes, and every device gets the
            whole loss.

    Returns:
        The `[...]` losses, or one number, in at least float32.

    Raises:
        IndexError: A concrete label is outside `[0, V)`, and is not `ignore_index`.
        ValueError: The shapes do not fit one another, or an option is out of range.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> weight = jnp.log(jnp.array([[1.0], [3.0]]))
        >>> with jnp.printoptions(precision=3):
        ...     print(linear_cross_entropy(jnp.ones((2, 1)), weight, [1, -100]))
        [0.288 0.   ]
    """
    check_inputs("x", x, weight, None)
    labels = checks.integers("labels", labels)
    checks.shape("labels", labels, x.shape[:-1], "", x=x)
    options = api.checked_options(reduction, axis_name)
    classes = options.all_classes(weight.shape[0])
    labels, ignored = api.checked_labels("labels", labels, ignore_index, classes, "weight")
    smoothing = api.checked_smoothing(label_smoothing, checks.compute_dtype(x))
    head = Head(resolve_precision(None), checked_cap(logits_soft_cap))
    return _jitted_linear_cross_entropy(x, weight, labels, ignored, smoothing, head, options)


@partial(jax.jit, static_argnums=(5, 6))
def _jitted_linear_cross_entropy(
    x: jax.Array,
    weight: jax.Array,
    labels: jax.Array,
    ignore_index: jax.Array,
    smoothing: jax.Array,
    head: Head,
    options: Options,
) -> jax.Array:
    def of_tokens(tokens: Any, weight: jax.Array) -> Sums:
        x, labels = tokens
        per_token = PartitionSpec(*spec_of(x)[:-1])
        sums = partial(sums_by_blocks, head)
        return automatically_sharded(sums, Sums._make([per_token] * 4), x, weight, labels)

    classes, dtype = weight.shape[0], smoothing.dtype
    run = options.run_on_this_device(classes)
    counted = counted_labels(labels, ignore_index, options.all_classes(classes))
    x = jnp.where(counted[..., None] >= 0, x, 0)
    sums = with_shared_parameters(of_tokens, (x, run.own_numbers(counted)), weight)
    weights = Weights(run.holds(counted).astype(dtype), jnp.asarray(classes, dtype))
    return loss_from(sums, weights, run, labels, ignore_index, smoothing, options)
