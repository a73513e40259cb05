"""The two passes, with their calls of the kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from npujax._core import switch
from npujax._core.dispatch import Pass
from npujax._core.forms import FLOATS, cpu_kernel
from npujax._core.native import Run
from npujax._ops.quantization import formula
from npujax._ops.quantization.blocks import Block

_MOST_ROWS = 31  # With more, it pays to convert the weight once for all of them.


def _quantize_kernel(run: Run, x: jax.Array, scale: None, **_: Any) -> tuple[jax.Array, ...]:
    q, scales = (
        ShapeDtypeStruct(x.shape, jnp.int8),
        ShapeDtypeStruct((*x.shape[:-1], 1), jnp.float32),
    )
    return run("quantize_rows", inputs={"x": x}, results={"q": q, "scale": scales})


def _quantize_declines(
    x: jax.Array, scale: jax.Array | None, *, dtype: np.dtype, block: Block, rule: str
) -> str | None:
    is_by_rows = block == (*[1] * (x.ndim - 1), None)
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
    lhs_scale: None,
    rhs_scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    dtype: Any,
) -> jax.Array:
    columns = rhs.shape[1]
    scale = None if rhs_scale is None else jnp.broadcast_to(rhs_scale, (1, columns))
    (out,) = run(
        "int8_weight_product",
        inputs={"lhs": lhs, "rhs": rhs, "scale": scale, "bias": bias},
        results={"out": ShapeDtypeStruct((*lhs.shape[:-1], columns), dtype)},
        columns=columns,
    )
    return out


def _product_declines(
    lhs: jax.Array, rhs: jax.Array, lhs_scale: Any, rhs_scale: Any, bias: Any, *, dtype: Any
) -> str | None:
    if lhs.dtype == jnp.int8 or lhs_scale is not None or rhs.dtype != jnp.int8 or rhs.ndim != 2:
        return "takes only floats with no scale, by one matrix of int8"
    if rhs_scale is not None and rhs_scale.shape[0] != 1:
        return "takes no scale that changes along the summed axis"
    if lhs.size > _MOST_ROWS * lhs.shape[-1] and not switch.current().every_size:
        return "is slower than XLA with so many rows"
    return None


product = Pass(
    formula.dense_product,
    [cpu_kernel(_product_kernel, (*FLOATS, jnp.int8), declines=_product_declines)],
    name="quantized_matmul",
    is_product=True,
)
