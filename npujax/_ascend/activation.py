"""The activations as Ascend has them."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._ascend.common import card
from npujax._ascend.common.ascend_checks import out_of_scope
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    NO_BACKWARD,
    CardRules,
    Execution,
    Operator,
    Schema,
)
from npujax._ascend.common.out import Tensor, ascend_operator, read
from npujax._ascend.common.padding import Padding, Varying, by_token
from npujax._core import checks
from npujax._core.checks import Number
from npujax._ops.activation import api, formula
from npujax._ops.activation.clipped import clipped_swiglu
from npujax._ops.activation.formula import Unit
from npujax._ops.activation.passes import result_shape


@ascend_operator
def npu_swiglu(self: Tensor, dim: int = -1) -> jax.Array:
    """`a * sigmoid(a) * b`, for the halves of `self`.

    In JAX: `npujax.swiglu`.

    Args:
        self: Any shape.
        dim: The axis to halve.

    Returns:
        An array like `self`, with that axis halved.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{npu_swiglu(jnp.array([1.0, 2.0]))[0]:.4f}")
        1.4621
    """
    (x,) = read(self)
    return api.activate(x, Unit(formula.SILU, api.halved_axis("dim", dim, "self", x)))


@ascend_operator
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> jax.Array:
    """The gradient of `npu_swiglu`.

    In JAX: `jax.vjp` of `npujax.swiglu`. The other arguments are those of
    `npujax.compat.npu_swiglu`.

    Args:
        grad_output: That of its result.

    Returns:
        An array like `self`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_swiglu_backward(jnp.ones(1), jnp.array([0.0, 2.0])))
        [1. 0.]
    """
    grad, x = read(grad_output, self)
    return _gradient(grad, x, Unit(formula.SILU, api.halved_axis("dim", dim, "self", x)))


@ascend_operator
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`a * gelu(b)`, for the halves of `self`.

    In JAX: `npujax.geglu`.

    Args:
        self: Any shape.
        dim: The axis to halve.
        approximate: 1 for GELU's tanh form, and 0 for erf.
        activate_left: Gives `gelu(a) * b`.

    Returns:
        That product, and the GELU of the activated half.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> y, gelu = npu_geglu(jnp.array([2.0, 1.0]))
        >>> print(f"{y[0]:.4f} {gelu[0]:.4f}")
        1.6824 0.8412
    """
    (x,) = read(self)
    axis = api.halved_axis("dim", dim, "self", x)
    unit = Unit(api.gelu_gate(approximate), axis, checks.flag("activate_left", activate_left))
    return _geglu(x, unit)


@partial(jax.jit, static_argnums=1)
def _geglu(x: jax.Array, unit: Unit) -> tuple[jax.Array, jax.Array]:
    assert unit.axis is not None
    first, second = jnp.split(x, 2, unit.axis)
    activated = first if unit.activates_first else second
    return api.activate(x, unit), api.activate(activated, Unit(unit.gate))


@ascend_operator
def npu_gelu(self: Tensor, *, approximate: str = "none") -> jax.Array:
    """GELU.

    In JAX: `jax.nn.gelu`.

    Args:
        self: Any shape.
        approximate: "none" for erf, or "tanh".

    Returns:
        An array like `self`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{npu_gelu(jnp.array(1.0)):.4f}")
        0.8413
    """
    (x,) = read(self)
    return api.activate(x, _gelu_unit(x, approximate))


@ascend_operator
def npu_gelu_backward(grad_output: Tensor, self: Tensor, *, approximate: str = "none") -> jax.Array:
    """The gradient of `npu_gelu`.

    In JAX: `jax.vjp` of `jax.nn.gelu`. The other arguments are those of `npujax.compat.npu_gelu`.

    Args:
        grad_output: That of its result.

    Returns:
        An array like `self`.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(npu_gelu_backward(jnp.ones(1), jnp.zeros(1)))
        [0.5]
    """
    grad, x = read(grad_output, self)
    return _gradient(grad, x, _gelu_unit(x, approximate))


@ascend_operator
def npu_fast_gelu(self: Tensor) -> jax.Array:
    """`self * sigmoid(1.702 * self)`.

    In JAX: `npujax.fast_gelu`.

    Args:
        self: Any shape.

    Returns:
        An array like `self`.

    Raises:
        TypeError: `self` is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{npu_fast_gelu(jnp.array(1.0)):.4f}")
        0.8458
    """
    (x,) = read(self)
    checks.floats(self=x)
    return api.fast_gelu(x)


@ascend_operator
def fast_gelu(self: Tensor) -> jax.Array:
    """Another name for `npu_fast_gelu`.

    In JAX: `npujax.fast_gelu`.

    Args:
        self: Any shape.

    Returns:
        An array like `self`.

    Raises:
        TypeError: `self` is not an array of floats.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{fast_gelu(jnp.array(1.0)):.4f}")
        0.8458
    """
    return npu_fast_gelu(self)


def _gelu_unit(x: Any, approximate: str) -> Unit:
    checks.floats(self=x)
    return Unit(api.gelu_gate(checks.choice("approximate", approximate, "none", "tanh") == "tanh"))


def _gradient(grad: Any, x: Any, unit: Unit) -> jax.Array:
    checks.floats(grad_output=grad)
    why = "the result's" if unit.axis is None else f"halved along dim {unit.axis}"
    checks.shape("grad_output", grad, result_shape(x, unit), why, self=x)
    checks.same_dtype("grad_output", grad, "self", x)
    return api.gradient(grad, x, unit)


@ascend_operator
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: None = None,
    dim: int = -1,
    alpha: Number = 1.702,
    limit: Number = 7.0,
    bias: Number = 1.0,
    interleaved: bool = True,
) -> jax.Array:
    """The activation of GPT-OSS, by **default** on the even and the odd elements.

    In JAX: `npujax.clipped_swiglu`. The other arguments are those of `npujax.clipped_swiglu`.

    Args:
        dim: The axis to halve.

    Returns:
        An array like `x`, with that axis halved.

    Raises:
        ValueError: A shape or an option is wrong.
        TypeError: A dtype is wrong.
        NotImplementedError: `group_index`, and `interleaved` on any axis but the last.

    Examples:
        >>> import jax.numpy as jnp
        >>> print(f"{npu_clipped_swiglu(jnp.array([9.0, -9.0]))[0]:.3f}")
        -42.000
    """
    out_of_scope(group_index=group_index)
    (x,) = read(x)
    axis = api.halved_axis("dim", dim, "x", x)
    if checks.flag("interleaved", interleaved) and axis != x.ndim - 1:
        raise NotImplementedError(f"interleaved with dim={dim} is not implemented, only the last")
    return clipped_swiglu(x, axis, alpha=alpha, limit=limit, bias=bias, interleaved=interleaved)


def _limits(self: Any) -> None:
    """The input is float16, bfloat16 or float32."""
    card.floats(self=self)


def _swiglu_limits(self: Any) -> None:
    """The input is float16, bfloat16 or float32, and is not empty. The manual also asks that it be
    contiguous, which is not enforced.
    """
    card.floats(self=self)
    card.not_empty(self, "self")


def _elementwise_padding(self: Any) -> Padding:
    return by_token(self.shape, arguments=["self", "grad_output"], results=["y", "dx"])


def _halving_padding(self: Any, dim: int) -> Padding | None:
    if not -self.ndim <= dim < self.ndim:
        return None
    axis = dim % self.ndim
    before, after = Varying(self.shape[:axis]), Varying(self.shape[axis + 1 :], least=1)
    layout = (before, None, after) if axis else (None, after)
    arguments = dict.fromkeys(["self", "grad_output"], layout)
    results = dict.fromkeys(["y", "gelu", "dx"], layout)
    return Padding(arguments, results, changes={"dim": layout.index(None)})


def _clipped_limits(x: Any) -> None:
    """The input is float16, bfloat16 or float32."""
    card.floats(x=x)


def _clipped_padding(x: Any, dim: int) -> Padding | None:
    return by_token(x.shape[:-1], arguments=["x"], results=["y"]) if dim == -1 else None


_Y, _DX, _FLOATS = Schema(["y"]), Schema(["dx"]), CardRules(_limits)
_ELEMENTWISE, _HALVING = Execution(_elementwise_padding), Execution(_halving_padding)
OPERATORS = [
    Operator(npu_swiglu, _Y, CardRules(_swiglu_limits), _HALVING),
    Operator(npu_swiglu_backward, _DX, CardRules(_swiglu_limits), _HALVING),
    Operator(npu_geglu, Schema(["y", "gelu"]), _FLOATS, _HALVING, FIRST_RESULT_ONLY),
    Operator(npu_gelu, _Y, _FLOATS, _ELEMENTWISE),
    Operator(npu_gelu_backward, _DX, _FLOATS, _ELEMENTWISE),
    Operator(npu_fast_gelu, _Y, _FLOATS, _ELEMENTWISE),
    Operator(fast_gelu, _Y, _FLOATS, _ELEMENTWISE),
    Operator(
        npu_clipped_swiglu, _Y, CardRules(_clipped_limits), Execution(_clipped_padding), NO_BACKWARD
    ),
]
