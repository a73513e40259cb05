"""The passes, each with its call of kernel.cc."""

import jax

from npujax._core.dispatch import Pass
from npujax._core.native import Run
from npujax._ops.adam import formula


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
    decays: bool,
) -> tuple[jax.Array, ...]:
    updates = {"var": var, "m": m, "v": v}
    if compensation is not None:
        updates["compensation"] = compensation
    inputs = {"grad": grad, "coefficients": coefficients, "v_max": v_max}
    return run("adam_step", inputs=inputs, updates=updates, nesterov=nesterov, decays=decays)


def _sum_of_squares_kernel(run: Run, scale: jax.Array, grads: list[jax.Array]) -> jax.Array:
    inputs = {"scale": scale} | {f"grad{i}": grad for i, grad in enumerate(grads)}
    (total,) = run("sum_of_squares", inputs=inputs, results={"total": scale})
    return total


adam_step = Pass(formula.adam_step, step_kernel, shared=("coefficients",), least_size=2**12)
sum_of_squares = Pass(formula.sum_of_squares, _sum_of_squares_kernel, least_size=2**12)
