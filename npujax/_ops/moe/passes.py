"""The passes, each with its call of cpu.cc."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from npujax._cpu.native import Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel, for_accelerators
from npujax._dispatch.passes import Pass
from npujax._ops.moe import formula, formula_for_accelerators


def _sort_kernel(run: Run, expert_ids: jax.Array) -> tuple[jax.Array, ...]:
    flat = ShapeDtypeStruct((expert_ids.size,), expert_ids.dtype)
    return run("moe_sort", inputs={"ids": expert_ids}, results={"order": flat, "positions": flat})


def _forward_kernel(
    run: Run, rows: jax.Array, positions: jax.Array, probs: jax.Array | None
) -> jax.Array:
    (out,) = run(
        "moe_combine_forward",
        inputs={"rows": rows, "positions": positions, "probs": probs},
        results={"out": ShapeDtypeStruct((len(positions), rows.shape[1]), rows.dtype)},
        width=rows.shape[1],
    )
    return out


def _backward_kernel(
    run: Run,
    grad: jax.Array,
    rows: jax.Array | None,
    positions: jax.Array,
    probs: jax.Array | None,
    *,
    row_count: int,
) -> tuple[jax.Array, ...]:
    width = grad.shape[1]
    return run(
        "moe_combine_backward",
        inputs={"grad": grad, "rows": rows, "positions": positions, "probs": probs},
        results={"drows": ShapeDtypeStruct((row_count, width), grad.dtype), "dprobs": probs},
        width=width,
    )


sort = Pass(formula.sort_copies, [cpu_kernel(_sort_kernel, [jnp.int32])], name="moe, sorting")
forward = Pass(
    formula.combine_forward,
    [cpu_kernel(_forward_kernel, [*KERNEL_FLOATS, jnp.int32])],
    name="moe, gathering",
)
backward = Pass(
    formula.combine_backward,
    [
        cpu_kernel(_backward_kernel, [*KERNEL_FLOATS, jnp.int32]),
        for_accelerators(
            formula_for_accelerators.combine_backward, formula_for_accelerators.declines
        ),
    ],
    name="moe_unpermute, backward",
)
