"""The activations' passes in plain JAX. Each is `x * gate(x)`, and a gated unit has a factor."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks


class Logistic(NamedTuple):
    """The gate `sigmoid(linear * x + cubic * x**3)`."""

    linear: float
    cubic: float = 0.0


SILU = Logistic(1.0)
FAST_GELU = Logistic(1.702)
# (1 + tanh(u)) / 2 = sigmoid(2 u), which does not cancel where u is very negative.
TANH_GELU = Logistic(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
ERF_GELU = None  # Its gate is the normal distribution function.

# Every gate is exactly 0 or 1 beyond this, and a power of a larger `x` could overflow.
SATURATED = 1e4


# One array, or a pair: what is activated, and its factor.
Input = jax.Array | tuple[jax.Array, jax.Array]


class Unit(NamedTuple):
    gate: Logistic | None
    axis: int | None = None  # Along which one array has two halves, if it does. Not negative.
    activates_first: bool = True  # The other half is the factor.


def _gate_and_slope(x: jax.Array, gate: Logistic | None) -> tuple[jax.Array, jax.Array]:
    x = jnp.clip(x, -SATURATED, SATURATED)
    if gate is None:
        return lax.erfc(-x * math.sqrt(0.5)) / 2, jnp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    logit = x * (gate.linear + gate.cubic * x * x)
    is_positive = logit >= 0
    small = jnp.exp(jnp.where(is_positive, -logit, logit))
    larger = 1 / (1 + small)  # Of sigmoid(logit) and sigmoid(-logit).
    smaller = small * larger
    slope = larger * smaller * (gate.linear + 3 * gate.cubic * x * x)
    return jnp.where(is_positive, larger, smaller), slope


def _halves(x: Input, unit: Unit) -> tuple[jax.Array, jax.Array | None]:
    """What is activated, and its factor."""
    if isinstance(x, tuple):
        return x
    if unit.axis is None:
        return x, None
    first, second = jnp.split(x, 2, unit.axis)
    return (first, second) if unit.activates_first else (second, first)


def activation_forward(x: Input, *, unit: Unit) -> jax.Array:
    activated, factor = _halves(x, unit)
    dtype, wide = activated.dtype, checks.compute_dtype(activated)
    activated = activated.astype(wide)
    gate, _ = _gate_and_slope(activated, unit.gate)
    y = activated * gate
    return (y if factor is None else y * factor.astype(wide)).astype(dtype)


def activation_backward(grad: jax.Array, x: Input, *, unit: Unit) -> Input:
    activated, factor = _halves(x, unit)
    dtype, wide = activated.dtype, checks.compute_dtype(activated)
    activated, grad = activated.astype(wide), grad.astype(wide)
    gate, slope = _gate_and_slope(activated, unit.gate)
    dactivated = grad * (gate + activated * slope)
    if factor is None:
        return dactivated.astype(dtype)
    dfactor = grad * (activated * gate)
    halves = (dactivated * factor.astype(wide)).astype(dtype), dfactor.astype(dtype)
    if isinstance(x, tuple):
        return halves
    return jnp.concatenate(halves if unit.activates_first else halves[::-1], unit.axis)
