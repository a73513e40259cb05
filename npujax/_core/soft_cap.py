"""Soft-capping, which keeps logits between `-cap` and `cap`. A cap of None changes nothing."""

from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks

# Between these, a cap and its inverse are both ordinary float32 numbers.
_LEAST, _MOST = 1e-30, 1e30


def checked_cap(logits_soft_cap: Any) -> float | None:
    if logits_soft_cap is None:
        return None
    cap = checks.static_number("logits_soft_cap", logits_soft_cap)
    if not _LEAST <= cap <= _MOST:
        raise ValueError(f"logits_soft_cap must be None or from {_LEAST} to {_MOST}, got {cap}")
    return cap


def capped(logits: jax.Array, cap: float | None) -> jax.Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def through_cap(gradient: jax.Array, capped_logits: jax.Array, cap: float | None) -> jax.Array:
    """From the gradient of the capped logits, that of the logits before."""
    if cap is None:
        return gradient
    tanh = capped_logits / cap
    return gradient * (1 - tanh) * (1 + tanh)
