"""The one pass, with its call of kernel.cc, and when that or a float32 product is the faster."""

import math

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._core import checks
from npujax._cpu import native
from npujax._cpu.native import Run
from npujax._dispatch import switch
from npujax._dispatch.forms import FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.matmul.formula import Operands, Product, linear_products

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


def _is_large(operands: Operands, how: Product) -> bool:
    sizes = operands.left.size, operands.right.size
    inner = math.prod(operands.left.shape[axis] for axis in how.summed[0])
    return checks.is_static(*sizes) and min(sizes) >= _LEAST_SIDE * inner


def _is_thin(operands: Operands, how: Product) -> bool:
    """Whether a few rows meet a weight as it lies, which thin.cc reads just once."""
    left, right, _ = operands
    are_both_by_rows = how.summed == ((left.ndim - 1,), (right.ndim - 1,))
    return are_both_by_rows and left.size < _LEAST_SIDE * left.shape[-1]


def _declines(*all_operands: Operands, products: tuple[Product, ...], widens: bool) -> str | None:
    """XLA's products use all that the CPU at hand has, and a narrower kernel may not."""
    choice = switch.current()
    if choice.every_size:
        return None
    is_slow_in_xla = (
        all_operands[0].left.dtype != jnp.float32 or choice.instruction_set != "baseline"
    )
    if is_slow_in_xla and all(map(_is_thin, all_operands, products)):
        return None
    if not all(map(_is_large, all_operands, products)):
        return "is slower than XLA with so few rows or columns"
    if choice.instruction_set == "baseline":
        return "is slower than XLA with the baseline instruction set"
    if all_operands[0].left.dtype == jnp.bfloat16 and native.multiplies_bfloat16():
        uses_them_too = choice.instruction_set == "avx512" and native.is_amd_with_bfloat16()
        if not uses_them_too:
            return "is slower than XLA, which uses this CPU's bfloat16 instructions"
    return None


_products = Pass(
    linear_products,
    [cpu_kernel(_kernel, FLOATS, declines=_declines, least_size=2**16)],
    name="linear",
    is_product=True,
)


def multiply(*pairs: tuple[Operands, Product]) -> list[jax.Array]:
    """Several products of arrays of one dtype, in one call of the kernel if it takes them."""
    all_operands, products = zip(*pairs, strict=True)
    are_large = all(map(_is_large, all_operands, products))
    # Only the kernels' library can ask the CPU what it has.
    has_instructions = switch.current().instruction_set is not None and native.multiplies_bfloat16()
    widens = are_large and all_operands[0].left.dtype == jnp.bfloat16 and not has_instructions
    return _products(*all_operands, products=products, widens=widens)
