"""The passes, each with its call of cpu.cc."""

import jax
import numpy as np

from npujax._cpu.native import DTYPES, Run
from npujax._dispatch.forms import KERNEL_FLOATS, cpu_kernel
from npujax._dispatch.passes import Pass
from npujax._ops.adam import formula
from npujax._ops.adam.rule import Decay, Rule


def step_kernel(
    run: Run,
    var: jax.Array,
    m: jax.Array,
    v: jax.Array,
    grad: jax.Array,
    coefficients: jax.Array,
    v_max: jax.Array | None,
    compensation: jax.Array | None,
    *,
    nesterov: bool,
    decay_mode: Decay,
) -> tuple[jax.Array, ...]:
    state = {"var": var, "m": m, "v": v, "v_max": v_max, "compensation": compensation}
    new_state = run(
        "adam_step",
        inputs={"grad": grad, "coefficients": coefficients},
        updates=state,
        nesterov=nesterov,
        decay_mode=decay_mode,
    )
    return tuple(array for array in new_state if array is not None)


def step_each_kernel(run: Run, table: list[list[int]], dtype: np.dtype, rule: Rule) -> None:
    """Steps contiguous arrays of one dtype in place, on the host.

    A row of `table` is their size, and the addresses of `grad`, `var`, `m`, `v` and `v_max` (or 0).
    """
    coefficients = rule.coefficients.pack(np.dtype(np.float32))
    run(
        "adam_step_each",
        inputs={"table": np.array(table, np.int64), "coefficients": coefficients},
        dtype=DTYPES.index(dtype),
        nesterov=rule.nesterov,
        decay_mode=rule.decay_mode,
    )


def _sum_of_squares_kernel(run: Run, scale: jax.Array, grads: list[jax.Array]) -> jax.Array:
    inputs = {"scale": scale} | {f"grad{i}": grad for i, grad in enumerate(grads)}
    (total,) = run("sum_of_squares", inputs=inputs, results={"total": scale})
    return total


adam_step = Pass(
    formula.adam_step,
    [cpu_kernel(step_kernel, KERNEL_FLOATS, least_size=2**12)],
    name="adam",
    tokenwise=True,
    parameters=("coefficients",),
)
sum_of_squares = Pass(
    formula.sum_of_squares,
    [cpu_kernel(_sum_of_squares_kernel, KERNEL_FLOATS, least_size=2**12)],
    name="gradient norm",
)
