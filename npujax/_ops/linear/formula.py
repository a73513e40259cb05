"""`linear` in plain JAX. It has no kernel: XLA's matrix products are near the CPU's peak."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from npujax._core import checks, native, switch
from npujax._core.dispatch import Pass
from npujax._core.products import Axes, product
from npujax._core.sharding import append_axis_spec, broadcast_param_like, gradient_of, spec_of

Inputs = tuple[jax.Array, jax.Array, jax.Array | None]


def forward(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, precision: lax.PrecisionLike
) -> jax.Array:
    spec = append_axis_spec(spec_of(x)[:-1], spec_of(weight)[0])
    y = _product(x, weight, ((x.ndim - 1,), (1,)), precision, spec)
    if bias is not None:
        y += broadcast_param_like(bias.astype(y.dtype), y)
    return y.astype(x.dtype)


def backward(precision: lax.PrecisionLike, inputs: Inputs, grad: jax.Array) -> Inputs:
    """By hand, since autodiff would widen `grad` first, and take it off a GPU's 16-bit units."""
    x, weight, bias = inputs
    token_axes = tuple(range(x.ndim - 1))
    dx = _product(grad, weight, ((x.ndim - 1,), (0,)), precision, spec_of(x))
    dweight = _product(grad, x, (token_axes, token_axes), precision, spec_of(weight))
    dbias = None if bias is None else gradient_of(bias, grad.astype(dx.dtype))
    return gradient_of(x, dx), gradient_of(weight, dweight), dbias


def _product(
    a: jax.Array, b: jax.Array, summed: Axes, precision: lax.PrecisionLike, spec: tuple
) -> jax.Array:
    """Most CPUs multiply bfloat16 faster in float32, unless an operand is nearly a vector."""
    summed_size = math.prod(a.shape[axis] for axis in summed[0])
    are_large = checks.is_static(a.size, b.size) and min(a.size, b.size) >= 64 * summed_size
    # Only the kernels' library can ask the CPU what it has.
    has_instructions = switch.current().instruction_set and native.multiplies_bfloat16()
    widens = a.dtype == jnp.bfloat16 and are_large and not has_instructions
    multiply = _widened_on_a_cpu if widens else product
    return multiply(a, b, summed=summed, precision=precision, spec=spec)


def widened_product(
    a: jax.Array, b: jax.Array, summed: Axes, precision: lax.PrecisionLike, spec: tuple
) -> jax.Array:
    return product(a.astype(jnp.float32), b.astype(jnp.float32), summed, precision, spec=spec)


_widened_on_a_cpu = Pass(widened_product, accelerator=product)
