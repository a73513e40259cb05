"""The activations as Ascend has them."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import card, checks
from npujax._core.out import Tensor, ascend_operator, read
from npujax._core.padding import Padding, Varying, by_token
from npujax._ops.activation import api, formula
from npujax._ops.activation.formula import Unit
from npujax._ops.activation.passes import result_shape


@ascend_operator
def npu_swiglu(self: Tensor, dim: int = -1) -> jax.Array:
    """`npujax.swiglu`."""
    (x,) = read(self)
    return api.activate(x, Unit(formula.SILU, api.halved_axis("dim", dim, "self", x)))


@ascend_operator
def npu_swiglu_backward(grad_output: Tensor, self: Tensor, dim: int = -1) -> jax.Array:
    """The gradient of `self`, given that of `npu_swiglu`'s result."""
    grad, x = read(grad_output, self)
    return _gradient(grad, x, Unit(formula.SILU, api.halved_axis("dim", dim, "self", x)))


@ascend_operator
def npu_geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[jax.Array, jax.Array]:
    """`npujax.geglu`, and the activated half's GELU. `approximate` is 1 for tanh, 0 for erf."""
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
    """GELU: by erf for "none", or in its "tanh" form."""
    (x,) = read(self)
    return api.activate(x, _gelu_unit(x, approximate))


@ascend_operator
def npu_gelu_backward(grad_output: Tensor, self: Tensor, *, approximate: str = "none") -> jax.Array:
    """The gradient of `self`, given that of `npu_gelu`'s result."""
    grad, x = read(grad_output, self)
    return _gradient(grad, x, _gelu_unit(x, approximate))


@ascend_operator
def npu_fast_gelu(self: Tensor) -> jax.Array:
    """`npujax.fast_gelu`."""
    (x,) = read(self)
    checks.floats(self=x)
    return api.fast_gelu(x)


@ascend_operator
def fast_gelu(self: Tensor) -> jax.Array:
    """Another name for `npu_fast_gelu`."""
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


def _limits(self: Any, **_: Any) -> None:
    card.floats(self=self)


def _swiglu_limits(self: Any, **_: Any) -> None:
    card.floats(self=self)
    card.not_empty(self, "self")


def _elementwise_padding(self: Any, **_: Any) -> Padding:
    return by_token(self.shape, "self grad_output", [True])


def _halving_padding(self: Any, dim: int, **_: Any) -> Padding | None:
    if not -self.ndim <= dim < self.ndim:
        return None
    axis = dim % self.ndim
    before, after = Varying(self.shape[:axis]), Varying(self.shape[axis + 1 :], least=1)
    layout = (before, None, after) if axis else (None, after)
    layouts = dict.fromkeys(["self", "grad_output"], layout)
    return Padding(layouts, [layout, layout], changes={"dim": layout.index(None)})


_elementwise = partial(card.Operator, limits=_limits, padding=_elementwise_padding)
_halving = partial(card.Operator, limits=_swiglu_limits, padding=_halving_padding)
OPERATORS = [
    _halving("npu_swiglu(Tensor self, int dim=-1) -> Tensor"),
    _halving("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor"),
    _halving(
        "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False)"
        " -> (Tensor, Tensor)",
        limits=_limits,
        differentiable=1,
    ),
    _elementwise("npu_gelu(Tensor self, *, str approximate='none') -> Tensor"),
    _elementwise(
        "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor"
    ),
    _elementwise("npu_fast_gelu(Tensor self) -> Tensor"),
    _elementwise("fast_gelu(Tensor self) -> Tensor"),
]
