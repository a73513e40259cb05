"""`swiglu`, `geglu` and `fast_gelu`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.sharding import spec_of, vary_alike, with_spec
from npujax._core.wrapped import takes_wrapped_arrays, unwrapped
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.activation import formula, passes
from npujax._ops.activation.formula import Input, Logistic, Unit

Gated = Array | Sequence[Array]


class _Default(int):
    """A value in a signature, which can be told from the same value that a caller passed."""


class _DefaultFlag(_Default):
    def __repr__(self) -> str:
        return repr(bool(self))


LAST_AXIS = _Default(-1)
_NOT_LEFT: Any = _DefaultFlag(False)


@takes_wrapped_arrays
def swiglu(x: Gated, axis: int = LAST_AXIS) -> jax.Array:
    """`gate * sigmoid(gate) * up`.

    Args:
        x: The pair `(gate, up)`, of one shape and dtype. It may instead be one array, whose first
            half is `gate` and whose second is `up`.
        axis: For one array, the axis to halve. It is static.

    Returns:
        An array like `gate`.

    Raises:
        ValueError: The axis is out of range or has an odd size, or is given with a pair.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{swiglu((jnp.array(1.0), jnp.array(2.0))):.4f}")
        1.4621
    """
    if is_pair(x):
        return activate(checked_pair(x, axis=axis), Unit(formula.SILU))
    return activate(x, Unit(formula.SILU, halved_axis("axis", axis, "x", x)))


@takes_wrapped_arrays
def geglu(
    x: Gated,
    axis: int = LAST_AXIS,
    *,
    approximate: bool | str = True,
    activate_left: bool = _NOT_LEFT,
) -> jax.Array:
    """`gelu(gate) * up`.

    Args:
        x: The pair `(gate, up)`, of one shape and dtype. It may instead be one array, whose
            **second** half is `gate`, unlike in `swiglu`.
        axis: For one array, the axis to halve. It is static.
        approximate: True, 1 or "tanh" for GELU's tanh form, and False, 0 or "none" for erf.
        activate_left: For one array, whether its first half is `gate`.

    Returns:
        An array like `gate`.

    Raises:
        ValueError: The axis is out of range or has an odd size, or a pair comes with `axis` or
            `activate_left`.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{geglu(jnp.array([1.0, 2.0]))[0]:.4f}")
        1.9546
    """
    if isinstance(approximate, str):
        approximate = checks.choice("approximate", approximate, "none", "tanh") == "tanh"
    gate = gelu_gate(approximate)
    if is_pair(x):
        return activate(checked_pair(x, axis=axis, activate_left=activate_left), Unit(gate))
    halved = halved_axis("axis", axis, "x", x)
    return activate(x, Unit(gate, halved, checks.flag("activate_left", activate_left)))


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


def is_pair(x: Any) -> bool:
    """A nested list of numbers is none, and is refused as it is for any other array."""
    return isinstance(x, list | tuple) and any(hasattr(item, "shape") for item in x)


def checked_pair(pair: Any, **for_one_array: Any) -> tuple[Array, Array]:
    if len(pair) != 2:
        raise ValueError(f"x must be one array or the pair (gate, up), got {len(pair)} items")
    for name, value in for_one_array.items():
        if not (value is None or isinstance(value, _Default)):
            raise ValueError(f"{name} is only for one array, and x is the pair (gate, up)")
    gate, up = map(unwrapped, pair)
    checks.alike(**{"x's gate": gate, "x's up": up})
    checks.same_dtype("x's up", up, "x's gate", gate)
    return gate, up


def split_alike(x: Input) -> Input:
    """Both arrays of a pair as split over the devices in one way, so that their gradients are."""
    if not isinstance(x, tuple):
        return x
    spec = max(map(spec_of, x), key=lambda spec: len(jax.tree.leaves(spec)))
    return vary_alike(tuple(with_spec(array, spec, *x) for array in x))


def halved_axis(name: str, axis: Any, x_name: str, x: Any) -> int:
    """Checks both, and gives the axis as a number from 0."""
    checks.floats(**{x_name: x})
    checks.rank(x_name, x, "...", "2 * width")
    axis = checks.whole(name, -1 if axis is LAST_AXIS else axis, -x.ndim, x.ndim - 1)
    if x.shape[axis] % 2 != 0:
        raise ValueError(f"{x_name} must have an even length along {name} {axis}, got {x.shape}")
    return axis % x.ndim


def _forward(unit: Unit, x: Input) -> jax.Array:
    return passes.forward(x, unit=unit)


def _forward_and_save(unit: Unit, x: Input) -> tuple[jax.Array, Input]:
    return passes.forward(x, unit=unit), x


def _pullback(unit: Unit, x: Input, grad: jax.Array) -> tuple[Input]:
    return (passes.backward(grad, x, unit=unit),)


_activate = with_gradient_rule(_forward, _forward_and_save, _pullback, static_count=1)


@partial(jax.jit, static_argnums=1)
def activate(x: Input, unit: Unit) -> jax.Array:
    return _activate(unit, split_alike(x))


@partial(jax.jit, static_argnums=2)
def gradient(grad: jax.Array, x: jax.Array, unit: Unit) -> jax.Array:
    return passes.backward(grad, x, unit=unit)
