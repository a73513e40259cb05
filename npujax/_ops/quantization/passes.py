"""The two passes, with their calls of the kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch import switch
from npujax._dispatch.forms import FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.quantization import formula
from npujax._ops.quantization.blocks import Block

_MOST_INT8_ROWS = 8  # With more, XLA's product of int8 by int8 is as fast.


def _quantize_kernel(run: Run, x: jax.Array, scale: None, **_: Any) -> tuple[jax.Array, ...]:
    q, scales = (
        ShapeDtypeStruct(x.shape, jnp.int8),
        ShapeDtypeStruct((*x.shape[:-1], 1), jnp.float32),
    )
    return run("quantize_rows", inputs={"x": x}, results={"q": q, "scale": scales})


def _quantize_declines(
    x: jax.Array, scale: jax.Array | None, *, dtype: np.dtype, block: Block, rule: str
) -> str | None:
    is_by_rows = x.ndim > 0 and block == (*[1] * (x.ndim - 1), None)
    if scale is None and is_by_rows and rule == "max":
        return None
    return 'only finds a scale for each row, by the rule "max"'


quantize = Pass(
    formula.quantize,
    [cpu_kernel(_quantize_kernel, (*FLOATS, jnp.int8), declines=_quantize_declines)],
    name="quantize",
)


def _product_kernel(
    run: Run,
    lhs: jax.Array,
    rhs: jax.Array,
    lhs_scale: jax.Array | None,
    rhs_scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    dtype: Any,
) -> jax.Array:
    columns = rhs.shape[1]

    def product(
        lhs: Any, rhs: Any, scale: Any = None, bias: Any = None, dtype: Any = "int32"
    ) -> Any:
        (out,) = run(
            "int8_weight_product",
            inputs={"lhs": lhs, "rhs": rhs, "scale": scale, "bias": bias},
            results={"out": ShapeDtypeStruct((*lhs.shape[:-1], columns), dtype)},
            columns=columns,
        )
        return out

    if lhs.dtype == jnp.int8:
        return formula.dense_product(
            lhs, rhs, lhs_scale, rhs_scale, bias, dtype=dtype, multiply=product
        )
    scale = None if rhs_scale is None else jnp.broadcast_to(rhs_scale, (1, columns))
    return product(lhs, rhs, scale, bias, dtype)


def _product_declines(
    lhs: jax.Array, rhs: jax.Array, lhs_scale: Any, rhs_scale: Any, bias: Any, *, dtype: Any
) -> str | None:
    if rhs.dtype != jnp.int8 or rhs.ndim != 2:
        return "takes only one matrix of int8 on the right"
    if lhs_scale is not None and lhs.dtype != jnp.int8:
        return "takes no scale for floats"
    summed_sizes = [
        scale.shape[axis] for scale, axis in ((lhs_scale, -1), (rhs_scale, 0)) if scale is not None
    ]
    if any(size != 1 for size in summed_sizes):
        return "takes no scale that changes along the summed axis"
    are_many = lhs.dtype == jnp.int8 and lhs.size > _MOST_INT8_ROWS * lhs.shape[-1]
    if are_many and not switch.current().every_size:
        return "is slower than XLA with so many rows of int8"
    return None


product = Pass(
    formula.dense_product,
    [cpu_kernel(_product_kernel, (*FLOATS, jnp.int8, jnp.int32), declines=_product_declines)],
    name="quantized_matmul",
    is_product=True,
)
