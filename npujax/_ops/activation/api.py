"""`swiglu`, `geglu` and `fast_gelu`."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.gradient_rule import with_gradient_rule
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.activation import formula, passes
from npujax._ops.activation.formula import Logistic, Unit


@takes_wrapped_arrays
def swiglu(x: Array, axis: int = -1) -> jax.Array:
    """`a * sigmoid(a) * b`, where `a` and `b` are the first and second halves of `x`.

    Args:
        x: Any shape.
        axis: The one to halve. It is static.

    Returns:
        An array like `x`, with that axis halved.

    Raises:
        ValueError: The axis is out of range, or its size is odd.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{swiglu(jnp.array([1.0, 2.0]))[0]:.4f}")
        1.4621
    """
    return activate(x, Unit(formula.SILU, halved_axis("axis", axis, "x", x)))


@takes_wrapped_arrays
def geglu(
    x: Array, axis: int = -1, *, approximate: bool | str = True, activate_left: bool = False
) -> jax.Array:
    """`a * gelu(b)` for the halves of `x`: not the half that `swiglu` activates.

    Args:
        x: Any shape.
        axis: The one to halve. It is static.
        approximate: True, 1 or "tanh" for GELU's tanh form, and False, 0 or "none" for erf.
        activate_left: Gives `gelu(a) * b`.

    Returns:
        An array like `x`, with that axis halved.

    Raises:
        ValueError: The axis is out of range, or its size is odd.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{geglu(jnp.array([1.0, 2.0]))[0]:.4f}")
        1.9546
    """
    halved = halved_axis("axis", axis, "x", x)
    if isinstance(approximate, str):
        approximate = checks.choice("approximate", approximate, "none", "tanh") == "tanh"
    return activate(
        x, Unit(gelu_gate(approximate), halved, checks.flag("activate_left", activate_left))
    )


@takes_wrapped_arrays
def fast_gelu(x: Array) -> jax.Array:
    """`x * sigmoid(1.702 * x)`.

    Args:
        x: Any shape.

    Returns:
        An array like `x`.

    Raises:
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{fast_gelu(jnp.array(1.0)):.4f}")
        0.8458
    """
    checks.floats(x=x)
    return activate(x, Unit(formula.FAST_GELU))


def gelu_gate(approximate: Any) -> Logistic | None:
    return formula.TANH_GELU if checks.flag("approximate", approximate) else formula.ERF_GELU


def halved_axis(name: str, axis: Any, x_name: str, x: Array) -> int:
    """Checks both, and gives the axis as a number from 0."""
    checks.floats(**{x_name: x})
    checks.rank(x_name, x, "...", "2 * width")
    axis = checks.whole(name, axis, -x.ndim, x.ndim - 1)
    if x.shape[axis] % 2 != 0:
        raise ValueError(f"{x_name} must have an even length along {name} {axis}, got {x.shape}")
    return axis % x.ndim


def _forward(unit: Unit, x: jax.Array) -> jax.Array:
    return passes.forward(x, unit=unit)


def _forward_and_save(unit: Unit, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return passes.forward(x, unit=unit), x


def _pullback(unit: Unit, x: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return (passes.backward(grad, x, unit=unit),)


_activate = with_gradient_rule(_forward, _forward_and_save, _pullback, static_count=1)


@partial(jax.jit, static_argnums=1)
def activate(x: jax.Array, unit: Unit) -> jax.Array:
    return _activate(unit, x)


@partial(jax.jit, static_argnums=2)
def gradient(grad: jax.Array, x: jax.Array, unit: Unit) -> jax.Array:
    return passes.backward(grad, x, unit=unit)
