"""What attention's two passes take and give."""

from typing import Any, NamedTuple

import jax


class Inputs(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None  # With four axes, of which any may be 1.
    sink: jax.Array | None
    scale: jax.Array


class Results(NamedTuple):
    """`largest` and `total` are `[B, Sq, N]`. Their derivatives take `largest` for a constant."""

    out: jax.Array
    # The largest of the seen logits and the sink, but at least the lowest finite number. A library
    # may give a larger number, and then a smaller `total`.
    largest: jax.Array
    total: jax.Array  # Of `exp(logit - largest)`, before dropout. It is 0 if there is no logit.
    # What rounding `out` to 16 bits lost, if it is kept for the backward pass. That subtracts sums
    # which nearly cancel, and multiplies what is left by keys that may be large.
    # Results that have it are those of exactly the keys that the backward pass is given.
    lost: jax.Array | None = None


class Gradients(NamedTuple):
    """The backward pass's results. The last three still have to be summed."""

    dquery: jax.Array
    dkey: jax.Array
    dvalue: jax.Array
    dlogits: jax.Array | None  # `[B, N, Sq, Sk]`, if it was asked for.
    dscale: jax.Array  # `[B, Sq, N]`
    mean_dweight: jax.Array  # `[B, Sq, N]`: what each weight's gradient is measured against.


def logits_shape(query: Any, key: Any) -> tuple[int, ...]:
    """`[B, N, Sq, Sk]`, or the last three if there is no batch."""
    *batch, queries, heads, _ = query.shape
    return (*batch, heads, queries, key.shape[-3])
