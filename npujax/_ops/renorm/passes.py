"""The pass, with its call of cpu.cc."""

from functools import partial

import jax
import jax.numpy as jnp

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel, for_accelerators
from npujax._dispatch.passes import Pass
from npujax._ops.renorm import formula


def renorm_kernel(
    run: Run, weight: jax.Array, ids: jax.Array, max_norm: jax.Array, *, norm_type: float
) -> jax.Array:
    rows, dim = weight.shape
    (table,) = run(
        "renorm",
        inputs={"ids": ids, "max_norm": max_norm},
        updates={"weight": weight},
        rows=rows,
        dim=dim,
        norm_type=norm_type,
    )
    return table


renorm = Pass(
    formula.renorm,
    [
        cpu_kernel(renorm_kernel, [*KERNEL_FLOATS, jnp.int32, jnp.int64], least_size=2**8),
        for_accelerators(partial(formula.renorm, on_cpu=False)),
    ],
    name="embedding_renorm",
)
