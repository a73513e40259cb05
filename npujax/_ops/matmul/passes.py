"""The passes, each with its call of a kernel in `cpu`, and when that is the faster."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._core import checks
from npujax._cpu import native
from npujax._cpu.native import Run
from npujax._dispatch import switch
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel, for_accelerators, gpu_library
from npujax._dispatch.passes import Pass
from npujax._ops.matmul import formula, tokamax
from npujax._ops.matmul.formula import Operands, Product, linear_products
from npujax._ops.matmul.quantized_formula import dense_product

# With fewer rows or columns in the result, copying the other operand costs more than it saves.
_LEAST_SIDE = 32


def _linear_kernel(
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


def _linear_declines(
    *all_operands: Operands, products: tuple[Product, ...], widens: bool
) -> str | None:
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
    return why_xla_is_faster(all_operands[0].left.dtype)


def why_xla_is_faster(dtype: Any) -> str | None:
    """For a large product of floats of this dtype."""
    instruction_set = switch.current().instruction_set
    if instruction_set == "baseline":
        return "is slower than XLA with the baseline instruction set"
    if dtype == jnp.bfloat16 and native.multiplies_bfloat16():
        uses_them_too = instruction_set == "avx512" and native.is_amd_with_bfloat16()
        if not uses_them_too:
            return "is slower than XLA, which uses this CPU's bfloat16 instructions"
    return None


_linear = Pass(
    linear_products,
    [cpu_kernel(_linear_kernel, KERNEL_FLOATS, declines=_linear_declines, least_size=2**16)],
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
    return _linear(*all_operands, products=products, widens=widens)


def _rows_kernel(
    run: Run,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    bias: jax.Array | None,
    *,
    transposed: bool,
    precision: Any,
) -> jax.Array:
    (out,) = run(
        "grouped_rows",
        inputs={"lhs": lhs, "rhs": rhs, "scales": None, "sizes": sizes, "bias": bias},
        results={"out": ShapeDtypeStruct((len(lhs), rhs.shape[1 if transposed else 2]), lhs.dtype)},
        rows=len(lhs),
        transposed=transposed,
    )
    return out


def _outer_kernel(
    run: Run, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, *, precision: Any
) -> jax.Array:
    (out,) = run(
        "grouped_outer",
        inputs={"lhs": lhs, "rhs": rhs, "sizes": sizes},
        results={"out": ShapeDtypeStruct((len(sizes), lhs.shape[1], rhs.shape[1]), lhs.dtype)},
        rows=len(lhs),
    )
    return out


_DTYPES = (*KERNEL_FLOATS, jnp.int32)

grouped_rows = Pass(
    formula.grouped_rows,
    [
        cpu_kernel(_rows_kernel, _DTYPES),
        gpu_library("tokamax", tokamax.rows, tokamax.declines),
        for_accelerators(partial(formula.grouped_rows, widens=False)),
    ],
    name="grouped_matmul",
    is_product=True,
)
grouped_outer = Pass(
    formula.grouped_outer,
    [
        cpu_kernel(_outer_kernel, _DTYPES),
        gpu_library("tokamax", tokamax.outer, tokamax.declines),
        for_accelerators(partial(formula.grouped_outer, widens=False)),
    ],
    name="grouped_matmul, gradient of rhs",
)

_MOST_INT8_ROWS = 8  # With more, XLA's product of int8 by int8 is as fast, unless ours has VNNI.
_GROUP_UNIT = 16


def _is_exact(lhs: jax.Array, lhs_scale: jax.Array | None, rhs_scale: jax.Array | None) -> bool:
    """Whether it is a product of int8 by int8, which is summed before it is scaled."""
    is_lhs_plain = lhs_scale is None or lhs_scale.shape[-1] == 1
    return lhs.dtype == jnp.int8 and is_lhs_plain and not _has_groups(rhs_scale)


def _has_groups(rhs_scale: jax.Array | None) -> bool:
    return rhs_scale is not None and rhs_scale.shape[0] > 1


def _quantized_kernel(
    run: Run,
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: jax.Array | None,
    rhs_scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    dtype: Any,
    group_size: int | None,
) -> jax.Array:
    inner, columns = rhs.shape

    def product(
        lhs: Any, rhs: Any, scale: Any = None, bias: Any = None, dtype: Any = "int32"
    ) -> Any:
        (out,) = run(
            "int8_weight_product",
            inputs={"lhs": lhs, "rhs": rhs, "scale": scale, "bias": bias},
            results={"out": ShapeDtypeStruct((*lhs.shape[:-1], columns), dtype)},
            columns=columns,
            group_size=group_size if group_size and _has_groups(scale) else inner,
        )
        return out

    if _is_exact(lhs, lhs_scale, rhs_scale):
        return dense_product(lhs, rhs, lhs_scale, rhs_scale, bias, dtype=dtype, multiply=product)
    if lhs_scale is not None:
        lhs = lhs.astype(jnp.float32) * lhs_scale.astype(jnp.float32)
    elif lhs.dtype == jnp.int8:
        lhs = lhs.astype(jnp.bfloat16)
    if rhs_scale is not None:
        rhs_scale = jnp.broadcast_to(rhs_scale.astype(jnp.float32), (len(rhs_scale), columns))
    return product(lhs, rhs, rhs_scale, None if bias is None else bias.astype(jnp.float32), dtype)


def _quantized_declines(
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: Any,
    rhs_scale: Any,
    bias: Any,
    *,
    dtype: Any,
    group_size: int | None,
) -> str | None:
    if rhs.dtype != jnp.int8 or rhs.ndim != 2:
        return "takes only one matrix of int8 on the right"
    if _has_groups(rhs_scale) and group_size and group_size % _GROUP_UNIT:
        return f"takes only groups of a multiple of {_GROUP_UNIT} inputs"
    choice = switch.current()
    are_many = _is_exact(lhs, lhs_scale, rhs_scale) and lhs.size > _MOST_INT8_ROWS * lhs.shape[-1]
    has_vnni = choice.instruction_set == "avx512" and native.has_vnni()
    # Intel's CPUs with bfloat16 instructions have more for int8 too, which no kernel uses.
    is_faster = has_vnni and why_xla_is_faster(jnp.bfloat16) is None
    if are_many and not is_faster and not choice.every_size:
        return "is slower than XLA with so many rows of int8"
    return None


quantized = Pass(
    dense_product,
    [
        cpu_kernel(
            _quantized_kernel, (*KERNEL_FLOATS, jnp.int8, jnp.int32), declines=_quantized_declines
        )
    ],
    name="quantized_matmul",
    is_product=True,
)
