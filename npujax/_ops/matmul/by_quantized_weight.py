"""The products of `linear` and of `grouped_matmul` with a `QuantizedWeight`, and their gradients.

Both have the same forms. A product is `transposed` if it sums over the inputs, as a forward pass
does, since those are the last axis of what is stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct, lax

from npujax._core import checks
from npujax._core.products import product
from npujax._core.sharding import broadcast_param_like, gradient_of
from npujax._cpu.native import Run
from npujax._dispatch import switch
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.gradient_rule import with_gradient_rule
from npujax._dispatch.passes import Pass
from npujax._ops.matmul import formula, passes
from npujax._ops.matmul.quantized_groups import by_groups
from npujax._ops.quantization.weight import QuantizedWeight, by_outputs, check_leaves

_GROUP_UNIT = 32
_MANY_ROWS = 128  # From so many on, widening the whole weight is a small part of a product.


def check_weight(name: str, weight: QuantizedWeight, operator: str, input_axis: int) -> None:
    check_leaves(name, weight)
    if weight.input_axis != input_axis:
        raise ValueError(
            f"{operator} needs a {name} that was quantized with input_axis={input_axis}, got one"
            f" with input_axis={weight.input_axis}"
        )


def quantized_weight_product(
    x: jax.Array,
    weight: QuantizedWeight,
    sizes: jax.Array | None,
    bias: jax.Array | None,
    *,
    transposed: bool,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """The formula. With `sizes`, only one matrix of the stack is widened at a time."""

    def dense(x: jax.Array, parameters: tuple) -> jax.Array:
        weight, bias = parameters
        summed = (x.ndim - 1,), (1 if transposed else 0,)
        out = product(x, by_outputs(weight, x.dtype), summed, precision, spec=())
        if bias is not None:
            out = out.astype(bias.dtype) + broadcast_param_like(bias, out)
        return out.astype(x.dtype)

    if sizes is None:
        return dense(x, (weight, bias))
    return by_groups(dense, x, (weight, bias), sizes, is_frozen=lambda array: array is not bias)


def _kernel(
    run: Run,
    x: jax.Array,
    weight: QuantizedWeight,
    sizes: jax.Array | None,
    bias: jax.Array | None,
    *,
    transposed: bool,
    precision: Any,
) -> jax.Array:
    rows = x.size // x.shape[-1]
    columns = weight.scales.shape[-2] if transposed else weight.shape[weight.input_axis]
    sizes = jnp.array([rows], jnp.int32) if sizes is None else sizes
    # Only a lone group may have another size, and rounding that up changes nothing.
    group_size = -(-weight.group_size // _GROUP_UNIT) * _GROUP_UNIT
    stored = {"rhs": weight.values, "scales": weight.scales}
    (out,) = run(
        "grouped_rows",
        inputs={"lhs": x, "sizes": sizes, "bias": bias} | stored,
        results={"out": ShapeDtypeStruct((*x.shape[:-1], columns), x.dtype)},
        rows=rows,
        transposed=transposed,
        bits=weight.bits,
        group_size=group_size,
    )
    return out


def _declines(
    x: jax.Array, weight: QuantizedWeight, sizes: jax.Array | None, bias: Any, **_: Any
) -> str | None:
    if weight.group_size % _GROUP_UNIT and weight.scales.shape[-1] > 1:
        return f"takes only a group_size that is a multiple of {_GROUP_UNIT}"
    is_large = sizes is None and x.size >= _MANY_ROWS * x.shape[-1]
    if is_large and not switch.current().every_size:
        return passes.why_xla_is_faster(x.dtype)
    return None


_FORMS = [cpu_kernel(_kernel, (*KERNEL_FLOATS, jnp.int8, jnp.int32), declines=_declines)]
_linear = Pass(
    quantized_weight_product,
    _FORMS,
    name="linear, quantized",
    tokenwise=True,
    parameters=("weight", "bias"),
    is_product=True,
)
_grouped = Pass(quantized_weight_product, _FORMS, name="grouped_matmul, quantized", is_product=True)


def _forward(precision: Any, x: jax.Array, weight: QuantizedWeight, sizes: Any, bias: Any) -> Any:
    multiply = _linear if sizes is None else _grouped
    return multiply(x, weight, sizes, bias, transposed=True, precision=precision)


def _forward_and_save(precision: Any, x: jax.Array, *others: Any) -> tuple[jax.Array, tuple]:
    return _forward(precision, x, *others), others


def _pullback(precision: Any, saved: tuple, grad: jax.Array) -> tuple:
    weight, sizes, bias = saved
    # Otherwise XLA would keep the floats that the forward pass made of every weight.
    weight, grad = lax.optimization_barrier((weight, grad))
    multiply = _linear if sizes is None else _grouped
    dx = multiply(grad, weight, sizes, None, transposed=False, precision=precision)
    if bias is None:
        return dx, None, None, None
    terms = grad.astype(bias.dtype)
    dbias = gradient_of(bias, terms) if sizes is None else formula.group_sums(terms, sizes)
    return dx, None, None, dbias


_product = with_gradient_rule(
    _forward, _forward_and_save, _pullback, static_count=1, is_linear_in_first=True
)


def multiply(
    precision: lax.PrecisionLike,
    x: jax.Array,
    weight: QuantizedWeight,
    sizes: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    """Inside `shard_map` the arrays must vary alike, and no mesh axis may be explicit."""
    wide_bias = None if bias is None else bias.astype(checks.compute_dtype(x, bias))
    return _product(precision, x, lax.stop_gradient(weight), sizes, wide_bias)
