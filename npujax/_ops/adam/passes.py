"""The passes, each with its call of kernel.cc."""

import jax
import numpy as np

from npujax._core.dispatch import Pass
from npujax._core.native import DTYPES, Run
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
    return run(
        "adam_step",
        inputs={"grad": grad, "coefficients": coefficients},
        updates={name: array for name, array in state.items() if array is not None},
        nesterov=nesterov,
        decay_mode=decay_mode,
    )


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


adam_step = Pass(formula.adam_step, step_kernel, shared=("coefficients",), least_size=2**12)
sum_of_squares = Pass(formula.sum_of_squares, _sum_of_squares_kernel, least_size=2**12)
