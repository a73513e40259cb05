"""`rotary_mul`: the rotary position embedding."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.sharding import vary_as
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._ops.rotary import formula, passes


@takes_wrapped_arrays
def rotary_mul(x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> jax.Array:
    """`x * cos + turn(x) * sin`, where `turn` makes `(-b, a)` of each pair `(a, b)`.

    Args:
        x: `[..., D]`, with `D` even.
        cos: Of `x`'s rank, with the whole `D` and each other axis `x`'s or 1, in any float dtype.
            Its halves need not be equal.
        sin: In that shape too.
        interleaved: A pair is two neighbours. Otherwise it is a value of the first half and its
            match in the second.

    Returns:
        An array like `x`.

    Raises:
        ValueError: The shapes do not fit one another, or `D` is odd.
        TypeError: An argument is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(rotary_mul(jnp.array([1.0, 2.0, 3.0, 4.0]), jnp.zeros(4), jnp.ones(4)))
        [-3. -4.  1.  2.]
    """
    check_inputs(x=x, cos=cos, sin=sin)
    return jitted_rotary_mul(x, cos, sin, checks.flag("interleaved", interleaved))


def check_inputs(**arrays: Any) -> None:
    """`x`, `cos` and `sin`, under the caller's names."""
    checks.floats(**arrays)
    (x_name, x), (cos_name, cos), (sin_name, sin) = arrays.items()
    if x.ndim == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"{x_name} must have a last axis of even length, got {x.shape}")
    checks.alike(**{cos_name: cos, sin_name: sin})
    if cos.ndim != x.ndim or cos.shape[-1] != x.shape[-1]:
        raise ValueError(
            f"{cos_name} must have the rank and the last axis of {x_name}, {x.shape},"
            f" got {cos.shape}"
        )
    checks.broadcasts(cos_name, cos, x.shape, f"that of {x_name}")


def _forward(interleaved: bool, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    return passes.rotary(x, cos, sin, interleaved=interleaved, transposed=False)


def _forward_and_save(interleaved: bool, x: Any, cos: Any, sin: Any) -> tuple[jax.Array, Any]:
    # The tables are seldom trained, and only their gradients need `x`.
    saved_x = x.value if cos.perturbed or sin.perturbed else None
    return _forward(interleaved, x.value, cos.value, sin.value), (saved_x, cos.value, sin.value)


def _backward(interleaved: bool, saved: Any, grad: Any) -> tuple:
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None, None
    x, cos, sin = saved
    dx = passes.rotary(grad, cos, sin, interleaved=interleaved, transposed=True)
    if x is None:
        return dx, None, None
    return dx, *formula.table_gradients(grad, x, cos, sin, interleaved)


_rotary = with_gradient_rule(
    _forward,
    _forward_and_save,
    _backward,
    static_count=1,
    symbolic_zeros=True,
    is_linear_in_first=True,
)


@partial(jax.jit, static_argnums=3)
def jitted_rotary_mul(x: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool) -> jax.Array:
    return _rotary(interleaved, vary_as(x, cos, sin), cos, sin)
