"""The one pass, with its call of cpu.cc."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.quantization import formula
from npujax._ops.quantization.blocks import Block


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
    [cpu_kernel(_quantize_kernel, (*KERNEL_FLOATS, jnp.int8), declines=_quantize_declines)],
    name="quantize",
)
