"""Chooses the form of a product: XLA's, XLA's in float32, or kernel.cc."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._core import checks, native, switch
from npujax._core.dispatch import Pass
from npujax._core.native import Run
from npujax._ops.linear.formula import Operands, Product, linear_products

# With fewer rows or columns in the result, copying the other operand costs more than it saves.
_LEAST_SIDE = 32


def _kernel(
    run: Run, *all_operands: Operands, products: tuple[Product, ...], widens: bool
) -> tuple[jax.Array, ...]:
    inputs: native.Named = {}
    results: native.Named = {}
    numbers: native.Named = {}
    for i, ((left, right, bias), how) in enumerate(zip(all_operands, products, strict=True)):
        left_summed, right_summed = how.summed
        rows = [size for axis, size in enumerate(left.shape) if axis not in left_summed]
        columns = [size for axis, size in enumerate(right.shape) if axis not in right_summed]
        wide_bias = None if bias is None else bias.astype(jnp.float32)
        inputs |= {f"{i}left": left, f"{i}right": right, f"{i}bias": wide_bias}
        results[f"{i}out"] = ShapeDtypeStruct((*rows, *columns), how.dtype)
        numbers[f"{i}inner"] = left.size // math.prod(rows)
        numbers[f"{i}left_transposed"] = left.ndim - 1 not in left_summed
        numbers[f"{i}right_transposed"] = right.ndim - 1 in right_summed
    return run("linear_products", inputs=inputs, results=results, count=len(products), **numbers)


def _never_widened(*all_operands: Operands, products: Any, widens: bool) -> list[jax.Array]:
    return linear_products(*all_operands, products=products, widens=False)


_in_xla = Pass(linear_products, accelerator=_never_widened)
_with_kernel = Pass(linear_products, _kernel, _never_widened, least_size=2**17)


def _is_large(operands: Operands, how: Product) -> bool:
    sizes = operands.left.size, operands.right.size
    inner = math.prod(operands.left.shape[axis] for axis in how.summed[0])
    return checks.is_static(*sizes) and min(sizes) >= _LEAST_SIDE * inner


def _kernel_is_faster(instruction_set: str | None, dtype: Any) -> bool:
    """XLA's products use all that the CPU at hand has, and a narrower kernel may not."""
    if instruction_set in (None, "baseline"):
        return False
    if dtype == jnp.bfloat16 and native.multiplies_bfloat16():
        return instruction_set == "avx512" and native.is_amd_with_bfloat16()
    return True


def multiply(*pairs: tuple[Operands, Product]) -> list[jax.Array]:
    """Several products of arrays of one dtype, in one call of the kernel if it takes them."""
    all_operands, products = zip(*pairs, strict=True)
    choice, dtype = switch.current(), all_operands[0].left.dtype
    are_large = all(map(_is_large, all_operands, products))
    # Only the kernels' library can ask the CPU what it has.
    has_instructions = choice.instruction_set is not None and native.multiplies_bfloat16()
    widens = are_large and dtype == jnp.bfloat16 and not has_instructions
    if choice.every_size or (are_large and _kernel_is_faster(choice.instruction_set, dtype)):
        return _with_kernel(*all_operands, products=products, widens=widens)
    if widens:
        return _in_xla(*all_operands, products=products, widens=True)
    return linear_products(*all_operands, products=products, widens=False)
