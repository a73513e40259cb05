"""The one pass, with its call of cpu.cc."""

import math

import jax
import jax.numpy as jnp

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.rotary import formula


def _kernel(
    run: Run, x: jax.Array, cos: jax.Array, sin: jax.Array, *, interleaved: bool, transposed: bool
) -> jax.Array:
    rows = jnp.arange(math.prod(cos.shape[:-1]), dtype=jnp.int32).reshape(cos.shape[:-1])
    # The last axes along which the tables are shared, such as the heads, need no entries.
    listed = max((axis + 1 for axis, size in enumerate(rows.shape) if size > 1), default=0)
    table_rows = jnp.broadcast_to(rows.reshape(rows.shape[:listed]), x.shape[:listed])
    (y,) = run(
        "rotary",
        inputs={"x": x, "cos": cos, "sin": sin, "table_rows": table_rows},
        results={"y": x},
        width=x.shape[-1],
        interleaved=interleaved,
        transposed=transposed,
    )
    return y


rotary = Pass(formula.rotary, [cpu_kernel(_kernel, KERNEL_FLOATS)], name="rotary_mul")
