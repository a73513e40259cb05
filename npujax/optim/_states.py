"""The states that hold more than `optax.ScaleByAdamState` does."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import optax


class CompensatedState(NamedTuple):
    """`optax.ScaleByAdamState`, and what rounding has so far kept from each parameter.

    Each leaf of `compensation` has its parameter's dtype, or float32 for a float16 one.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    nu: Any
    compensation: Any


class AmsgradState(NamedTuple):
    """`optax.ScaleByAdamState`, and the running maximum of `nu`: PyTorch's `max_exp_avg_sq`."""

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    nu: Any
    nu_max: Any


class CompensatedAmsgradState(NamedTuple):
    """`AmsgradState`, and the `compensation` of `CompensatedState`."""

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    nu: Any
    nu_max: Any
    compensation: Any


for _state in (CompensatedState, AmsgradState, CompensatedAmsgradState):
    _state.__module__ = "npujax.optim"  # So that a pickle names the public module.


def state_type(amsgrad: bool, compensated: bool) -> Any:
    if amsgrad:
        return CompensatedAmsgradState if compensated else AmsgradState
    return CompensatedState if compensated else optax.ScaleByAdamState
