"""`linear`: a matrix product and a bias, rounded once."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import lax

from npujax import _checks
from npujax._checks import Array
from npujax._ops._gradients import gradient_of
from npujax._ops._products import product
from npujax._ops._sharding import aligned, beside, spec_of

_Inputs = tuple[jax.Array, jax.Array, jax.Array | None]


def linear(
    x: Array, weight: Array, bias: Array | None = None, *, precision: lax.PrecisionLike = None
) -> jax.Array:
    """`x @ weight.T + bias`, accumulated in at least float32, as are its gradients.

    `x` is `[..., in]`, `weight` is `[out, in]` and `bias` is `[out]`. All have one dtype, which
    is also the result's. `precision=None` means true float32, not a GPU's TF32, unless
    `jax.default_matmul_precision` is set.

    >>> import jax.numpy as jnp
    >>> linear(jnp.array([1.0, 2.0]), jnp.array([[3.0, 4.0]]), jnp.array([0.5]))
    Array([11.5], dtype=float32)
    """
    check_inputs("x", x, weight, bias)
    return _core(x, weight, bias, _resolve(precision))


def linear_backward(grad: Array, x: Array, weight: Array) -> tuple[jax.Array, jax.Array]:
    """The gradients of `x` and `weight`, from checked arrays, with no forward pass."""
    return _core_backward(_resolve(None), (x, weight, None), grad)[:2]


def check_inputs(name: str, x: Array, weight: Array, bias: Array | None) -> None:
    """`name` is what the caller calls `x`."""
    _checks.floats(**{name: x}, weight=weight)
    _checks.rank(name, x, "...", "in")
    _checks.rank("weight", weight, "out", "in")
    _checks.shape("weight", weight, (weight.shape[0], x.shape[-1]), "[out, in]", **{name: x})
    _checks.same_dtype("weight", weight, name, x)
    if bias is not None:
        _checks.floats(bias=bias)
        _checks.shape("bias", bias, weight.shape[:1], "[out]", weight=weight)
        _checks.same_dtype("bias", bias, name, x)


def _resolve(precision: Any) -> lax.PrecisionLike:
    """Read at the call, so that a backward pass traced later has the same precision."""
    if precision is None:
        return jax.default_matmul_precision.value or "highest"
    parts = tuple(precision) if isinstance(precision, list | tuple) else None
    if not all(isinstance(part, Hashable) for part in parts or [precision]):
        raise TypeError(f"precision must be a lax.Precision, its name or a pair, got {precision!r}")
    return precision if parts is None else parts


def _forward(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, precision: lax.PrecisionLike
) -> jax.Array:
    spec = beside(spec_of(x)[:-1], spec_of(weight)[0])
    y = product(x, weight, ((x.ndim - 1,), (1,)), precision, spec=spec)
    if bias is not None:
        y += aligned(bias.astype(y.dtype), y)
    return y.astype(x.dtype)


def _backward(precision: lax.PrecisionLike, inputs: _Inputs, grad: jax.Array) -> _Inputs:
    # Autodiff would widen `grad` first, which takes a 16-bit product off a GPU's fast units.
    x, weight, bias = inputs
    lead = tuple(range(x.ndim - 1))
    dx = product(grad, weight, ((x.ndim - 1,), (0,)), precision, spec=spec_of(x))
    dweight = product(grad, x, (lead, lead), precision, spec=spec_of(weight))
    dbias = None if bias is None else gradient_of(bias, grad.astype(dx.dtype))
    return gradient_of(x, dx), gradient_of(weight, dweight), dbias


_linear = jax.custom_vjp(_forward, nondiff_argnums=(3,))
_linear.defvjp(lambda *args: (_forward(*args), args[:3]), _backward)
_core = jax.jit(_linear, static_argnums=3)
_core_backward = jax.jit(_backward, static_argnums=0)
