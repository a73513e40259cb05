"""`linear`: a matrix product and a bias, rounded once."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.sharding import PartitionSpec

from npujax._core import checks
from npujax._core.checks import Array
from npujax._core.products import Axes, resolve_precision
from npujax._core.sharding import (
    append_axis_spec,
    automatically_sharded,
    gradient_of,
    spec_of,
    vary_alike,
    varying_axes,
)
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._dispatch.parameters import with_shared_parameters
from npujax._ops.matmul import by_quantized_weight
from npujax._ops.matmul.formula import Operands, Product
from npujax._ops.matmul.passes import multiply
from npujax._ops.quantization.weight import QuantizedWeight


@takes_wrapped_arrays
def linear(
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None = None,
    *,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`x @ weight.T + bias`, accumulated in at least float32, as are its gradients.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`, which is PyTorch's layout, in `x`'s dtype. It may also be what
            `quantize_weight` made of one in any dtype, and then has no gradient.
        bias: `[out]`, in `x`'s dtype. It is added before the one rounding.
        precision: None means true float32, not a GPU's TF32, unless `jax.default_matmul_precision`
            is set.

    Returns:
        `[..., out]`, in `x`'s dtype.

    Raises:
        ValueError: The shapes do not fit, or a quantized weight's `input_axis` is not -1.
        TypeError: An argument is not an array of floats, or dtypes that must be one differ.

    Examples:
        >>> import jax.numpy as jnp
        >>> linear(jnp.array([1.0, 2.0]), jnp.array([[3.0, 4.0]]), jnp.array([0.5]))
        Array([11.5], dtype=float32)
    """
    if isinstance(weight, QuantizedWeight):
        checks.floats(x=x)
        by_quantized_weight.check_weight("weight", weight, "linear", input_axis=-1)
        _check_shapes_and_bias("x", x, weight, bias)
        return _jitted_quantized_linear(x, weight, bias, resolve_precision(precision))
    check_inputs("x", x, weight, bias)
    return _jitted_linear(x, weight, bias, resolve_precision(precision))


def linear_backward(grad: Array, x: Array, weight: Array) -> tuple[jax.Array, jax.Array]:
    """The gradients of `x` and `weight`, from checked arrays, with no forward pass."""
    return _jitted_gradients(resolve_precision(None), grad, x, weight)


def check_inputs(name: str, x: Array, weight: Array, bias: Array | None) -> None:
    """`name` is what the caller calls `x`."""
    checks.floats(**{name: x}, weight=weight)
    _check_shapes_and_bias(name, x, weight, bias)
    checks.same_dtype("weight", weight, name, x)


def _check_shapes_and_bias(name: str, x: Array, weight: Any, bias: Array | None) -> None:
    checks.rank(name, x, "...", "in")
    checks.rank("weight", weight, "out", "in")
    checks.shape("weight", weight, (weight.shape[0], x.shape[-1]), "[out, in]", **{name: x})
    if bias is not None:
        checks.floats(bias=bias)
        checks.shape("bias", bias, weight.shape[:1], "[out]", weight=weight)
        checks.same_dtype("bias", bias, name, x)


def _forward(
    precision: lax.PrecisionLike, x: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    spec = append_axis_spec(spec_of(x)[:-1], spec_of(weight)[0])
    how = Product(((x.ndim - 1,), (1,)), precision, spec, x.dtype)
    (y,) = multiply((Operands(x, weight, bias), how))
    return y


def _forward_and_save(precision: Any, x: Any, weight: Any, bias: Any) -> tuple[jax.Array, Any]:
    inputs = custom_vjp_primal_tree_values((x, weight, bias))
    # Only the structure of this is read. A frozen weight costs no product in the backward pass.
    wanted = [() if primal.perturbed else None for primal in (x, weight)]
    return _forward(precision, *inputs), (inputs, wanted)


def _pullback(precision: lax.PrecisionLike, saved: Any, grad: Any) -> tuple:
    if isinstance(grad, SymbolicZero):
        return None, None, None
    (x, weight, bias), wanted = saved
    dx, dweight = _gradients(precision, grad, x, weight, *(flag is not None for flag in wanted))
    dbias = None if bias is None else gradient_of(bias, grad.astype(checks.compute_dtype(x)))
    return dx, dweight, dbias


def _gradients(
    precision: lax.PrecisionLike,
    grad: jax.Array,
    x: jax.Array,
    weight: jax.Array,
    wants_dx: bool = True,
    wants_dweight: bool = True,
) -> tuple[Any, Any]:
    """By hand, since autodiff would widen `grad` first, and take it off a GPU's 16-bit units.

    Both come from one pass. Then XLA sees that `weight` has been read once its gradient exists,
    and an optimizer can update it in place without a copy.
    """

    def product_for(primal: jax.Array, other: jax.Array, summed: Axes) -> tuple[Operands, Product]:
        # Inside `shard_map` a sum over devices may follow, and must come before the rounding.
        is_whole = varying_axes(primal) == varying_axes(grad)
        dtype = primal.dtype if is_whole else checks.compute_dtype(primal)
        return Operands(grad, other), Product(summed, precision, spec_of(primal), dtype)

    token_axes, pairs = tuple(range(x.ndim - 1)), []
    if wants_dx:
        pairs.append(product_for(x, weight, ((x.ndim - 1,), (0,))))
    if wants_dweight:
        pairs.append(product_for(weight, x, (token_axes, token_axes)))
    terms = multiply(*pairs) if pairs else []
    dx = gradient_of(x, terms[0]) if wants_dx else None
    return dx, gradient_of(weight, terms[-1]) if wants_dweight else None


_linear = with_gradient_rule(
    _forward, _forward_and_save, _pullback, static_count=1, symbolic_zeros=True
)
_jitted_gradients = jax.jit(_gradients, static_argnums=0)


@partial(jax.jit, static_argnums=3)
def _jitted_linear(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, precision: lax.PrecisionLike
) -> jax.Array:
    def of_tokens(x: jax.Array, parameters: tuple[jax.Array, jax.Array | None]) -> jax.Array:
        return _linear(precision, x, *parameters)

    return with_shared_parameters(of_tokens, x, (weight, bias))


@partial(jax.jit, static_argnums=3)
def _jitted_quantized_linear(
    x: jax.Array, weight: QuantizedWeight, bias: jax.Array | None, precision: lax.PrecisionLike
) -> jax.Array:
    def of_tokens(x: jax.Array, parameters: tuple[QuantizedWeight, jax.Array | None]) -> jax.Array:
        weight, bias = parameters
        spec = PartitionSpec(*append_axis_spec(spec_of(x)[:-1], spec_of(weight.values)[0]))
        product = partial(by_quantized_weight.multiply, precision)
        return automatically_sharded(product, spec, *vary_alike((x, weight, None, bias)))

    return with_shared_parameters(of_tokens, x, (weight, bias))
