"""`scaled_masked_softmax`, in plain JAX."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.sharding import broadcast_param_like
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.passes import Pass

HIDDEN_LOGIT = -10000


@takes_wrapped_arrays
def scaled_masked_softmax(
    x: Array, mask: Array | None = None, *, scale: Number = 1.0, is_causal: bool = False
) -> jax.Array:
    """`softmax(where(mask, scale * x, -10000))` along the last axis.

    Args:
        x: The logits.
        mask: Booleans, where False masks that logit. Its axes are `x`'s or 1, and leading ones may
            be absent.
        scale: The factor.
        is_causal: Also hides what is above the diagonal of the last two axes, which must be equal.

    Returns:
        An array like `x`. The fill is finite, so a row that is all hidden is uniform.

    Raises:
        ValueError: The shapes do not fit one another.
        TypeError: An array has the wrong dtype.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(scaled_masked_softmax(jnp.zeros((2, 2)), is_causal=True))
        [[1.  0. ]
         [0.5 0.5]]
    """
    is_causal = checks.flag("is_causal", is_causal)
    return jitted_softmax(*checked(x, mask, scale, "is_causal" if is_causal else None), is_causal)


def checked(x: Array, mask: Array | None, scale: Number, causal_name: str | None) -> tuple:
    """`causal_name` is the caller's flag for hiding the upper triangle, if it is set."""
    checks.floats(x=x)
    checks.rank("x", x, "...", "keys")
    if mask is not None:
        checks.booleans("mask", mask)
        checks.broadcasts("mask", mask, x.shape, "that of x")
    if causal_name and (x.ndim < 2 or x.shape[-2] != x.shape[-1]):
        raise ValueError(f"with {causal_name}, x must have equal last two axes, got {x.shape}")
    return x, mask, checks.narrow(checks.number("scale", scale), checks.compute_dtype(x))


def masked_softmax(
    x: jax.Array, mask: jax.Array | None, scale: jax.Array, *, is_causal: bool
) -> Any:
    logits = scale * x.astype(scale.dtype)
    triangle = jnp.tri(x.shape[-1], dtype=bool) if is_causal else None
    for shown in (mask, triangle):
        if shown is not None:
            logits = jnp.where(broadcast_param_like(shown, x), logits, HIDDEN_LOGIT)
    return jax.nn.softmax(logits, axis=-1).astype(x.dtype)


_forward = Pass(masked_softmax, name="scaled_masked_softmax")


@partial(jax.jit, static_argnums=3)
def jitted_softmax(x: jax.Array, mask: jax.Array | None, scale: jax.Array, is_causal: bool) -> Any:
    return _forward(x, mask, scale, is_causal=is_causal)
