"""Chooses the form of a product: XLA's, XLA's in float32, or kernel.cc."""

import math

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._core import checks, native, switch
from npujax._core.dispatch import Pass
from npujax._core.native import Run
from npujax._ops.linear.formula import Product, linear_product

# With fewer rows or columns in the result, copying the other operand costs more than it saves.
_LEAST_SIDE = 32


def _kernel(
    run: Run,
    left: jax.Array,
    right: jax.Array,
    bias: jax.Array | None,
    *,
    how: Product,
    widens: bool,
) -> jax.Array:
    left_summed, right_summed = how.summed
    rows = [size for axis, size in enumerate(left.shape) if axis not in left_summed]
    columns = [size for axis, size in enumerate(right.shape) if axis not in right_summed]
    (out,) = run(
        "linear_product",
        inputs={
            "left": left,
            "right": right,
            "bias": None if bias is None else bias.astype("float32"),
        },
        results={"out": ShapeDtypeStruct((*rows, *columns), how.dtype)},
        inner=left.size // math.prod(rows),
        left_transposed=left.ndim - 1 not in left_summed,
        right_transposed=right.ndim - 1 in right_summed,
    )
    return out


def _never_widened(
    left: jax.Array, right: jax.Array, bias: jax.Array | None, *, how: Product, widens: bool
) -> jax.Array:
    return linear_product(left, right, bias, how=how)


_in_xla = Pass(linear_product, accelerator=_never_widened)
_with_kernel = Pass(linear_product, _kernel, _never_widened, least_size=2**17)


def multiply(left: jax.Array, right: jax.Array, bias: jax.Array | None, how: Product) -> jax.Array:
    choice = switch.current()
    inner = math.prod(left.shape[axis] for axis in how.summed[0])
    is_static = checks.is_static(left.size, right.size)
    is_large = is_static and min(left.size, right.size) >= _LEAST_SIDE * inner
    is_bfloat16 = left.dtype == jnp.bfloat16
    # Only the kernels' library can ask the CPU what it has.
    has_instructions = is_bfloat16 and choice.instruction_set and native.multiplies_bfloat16()
    gains_by_float32 = is_large and not has_instructions
    if not (gains_by_float32 or choice.every_size):
        return linear_product(left, right, bias, how=how)
    # XLA's products are built for the CPU at hand, and the baseline's are not.
    form = _with_kernel if choice.every_size or choice.instruction_set != "baseline" else _in_xla
    return form(left, right, bias, how=how, widens=is_bfloat16 and gains_by_float32)
