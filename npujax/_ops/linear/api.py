"""`linear`: a matrix product and a bias, rounded once."""

import jax
from jax import lax

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.products import Axes, resolve_precision
from npujax._core.sharding import append_axis_spec, gradient_of, spec_of, varying_axes
from npujax._ops.linear.formula import Product
from npujax._ops.linear.passes import multiply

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
    return _core(x, weight, bias, resolve_precision(precision))


def linear_backward(grad: Array, x: Array, weight: Array) -> tuple[jax.Array, jax.Array]:
    """The gradients of `x` and `weight`, from checked arrays, with no forward pass."""
    dx, dweight, _ = _core_backward(resolve_precision(None), (x, weight, None), grad)
    return dx, dweight


def check_inputs(name: str, x: Array, weight: Array, bias: Array | None) -> None:
    """`name` is what the caller calls `x`."""
    checks.floats(**{name: x}, weight=weight)
    checks.rank(name, x, "...", "in")
    checks.rank("weight", weight, "out", "in")
    checks.shape("weight", weight, (weight.shape[0], x.shape[-1]), "[out, in]", **{name: x})
    checks.same_dtype("weight", weight, name, x)
    if bias is not None:
        checks.floats(bias=bias)
        checks.shape("bias", bias, weight.shape[:1], "[out]", weight=weight)
        checks.same_dtype("bias", bias, name, x)


def _forward(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, precision: lax.PrecisionLike
) -> jax.Array:
    spec = append_axis_spec(spec_of(x)[:-1], spec_of(weight)[0])
    return multiply(x, weight, bias, Product(((x.ndim - 1,), (1,)), precision, spec, x.dtype))


def _forward_and_save(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, precision: lax.PrecisionLike
) -> tuple[jax.Array, _Inputs]:
    return _forward(x, weight, bias, precision), (x, weight, bias)


def _backward(precision: lax.PrecisionLike, inputs: _Inputs, grad: jax.Array) -> _Inputs:
    """By hand, since autodiff would widen `grad` first, and take it off a GPU's 16-bit units."""
    x, weight, bias = inputs
    wide, token_axes = checks.compute_dtype(x), tuple(range(x.ndim - 1))

    def gradient(primal: jax.Array, other: jax.Array, summed: Axes) -> jax.Array:
        # Inside `shard_map` a sum over devices may follow, and must come before the rounding.
        is_whole = varying_axes(primal) == varying_axes(grad)
        how = Product(summed, precision, spec_of(primal), primal.dtype if is_whole else wide)
        terms = multiply(grad, other, None, how)
        return terms if is_whole else gradient_of(primal, terms)

    dx = gradient(x, weight, ((x.ndim - 1,), (0,)))
    dweight = gradient(weight, x, (token_axes, token_axes))
    return dx, dweight, None if bias is None else gradient_of(bias, grad.astype(wide))


_linear = jax.custom_vjp(_forward, nondiff_argnums=(3,))
_linear.defvjp(_forward_and_save, _backward)
_core = jax.jit(_linear, static_argnums=3)
_core_backward = jax.jit(_backward, static_argnums=0)
