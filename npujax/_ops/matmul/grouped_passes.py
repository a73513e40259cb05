"""The passes, each with its call of kernel.cc."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import FLOATS, cpu_kernel, for_accelerators, gpu_library
from npujax._dispatch.passes import Pass
from npujax._ops.matmul import grouped_formula as formula
from npujax._ops.matmul import tokamax as ragged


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
        inputs={"lhs": lhs, "rhs": rhs, "sizes": sizes, "bias": bias},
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


_DTYPES = (*FLOATS, jnp.int32)

rows = Pass(
    formula.grouped_rows,
    [
        cpu_kernel(_rows_kernel, _DTYPES),
        gpu_library("tokamax", ragged.rows, ragged.declines),
        for_accelerators(partial(formula.grouped_rows, widens=False)),
    ],
    name="grouped_matmul",
    is_product=True,
)
outer = Pass(
    formula.grouped_outer,
    [
        cpu_kernel(_outer_kernel, _DTYPES),
        gpu_library("tokamax", ragged.outer, ragged.declines),
        for_accelerators(partial(formula.grouped_outer, widens=False)),
    ],
    name="grouped_matmul, gradient of rhs",
)
