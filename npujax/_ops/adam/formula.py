"""Adam's step, and the squares of the gradient norm, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax._ops.adam.rule import Coefficients, Decay


def adam_update(
    var: jax.Array | None,
    m: jax.Array,
    v: jax.Array,
    grad: jax.Array,
    coefficients: jax.Array,
    v_max: jax.Array | None,
    *,
    nesterov: bool,
    decay_mode: Decay,
) -> tuple[jax.Array, ...]:
    """`(var' - var, m', v')`, the first not yet rounded, and then `v_max'` if that is given.

    It is AMSGrad's running maximum of `v`, and takes the place of `v'` under the root.
    """
    c, compute_dtype = Coefficients.unpack(coefficients), coefficients.dtype
    g = c.grad_scale * grad.astype(compute_dtype)
    if decay_mode == Decay.L2:
        assert var is not None
        g += c.decay * var.astype(compute_dtype)
    new_m = c.beta1 * m.astype(compute_dtype) + c.one_minus_beta1 * g
    new_v = c.beta2 * v.astype(compute_dtype) + c.one_minus_beta2 * g * g
    numerator = c.beta1 * new_m + c.one_minus_beta1 * g if nesterov else new_m
    square = new_v if v_max is None else jnp.maximum(v_max.astype(compute_dtype), new_v)
    update = -c.step_size * numerator / (jnp.sqrt(square + c.epsilon_root) + c.epsilon)
    if decay_mode == Decay.DECOUPLED:
        assert var is not None
        update -= c.decay * var.astype(compute_dtype)
    results = update, new_m.astype(m.dtype), new_v.astype(v.dtype)
    return results if v_max is None else (*results, square.astype(v_max.dtype))


def adam_step(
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
    """`(var', m', v')`, and then those of `v_max'` and `compensation'` that are given.

    The last is Kahan's summation: what the rounding of `var'` loses is added to the next step.
    """
    update, *moments = adam_update(
        var, m, v, grad, coefficients, v_max, nesterov=nesterov, decay_mode=decay_mode
    )
    start = var.astype(update.dtype)
    if compensation is None:
        return (start + update).astype(var.dtype), *moments
    wanted = update + compensation.astype(update.dtype)
    reached = rounded_to(start + wanted, var.dtype)
    lost = lost_in_rounding(start, wanted, reached)
    return reached.astype(var.dtype), *moments, lost.astype(compensation.dtype)


def lost_in_rounding(start: jax.Array, wanted: jax.Array, reached: jax.Array) -> jax.Array:
    """Nothing is owed to an infinite parameter: `inf - inf` would make it NaN at the next step."""
    lost = wanted - (reached - start)
    return jnp.where(jnp.isfinite(lost), lost, 0)


def rounded_to(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """`value.astype(dtype).astype(value.dtype)`, which XLA would be free to leave out."""
    info = jnp.finfo(dtype)
    normal = lax.reduce_precision(value, info.nexp, info.nmant)
    if dtype != np.float16:
        return normal
    # `reduce_precision` flushes subnormals, and float16's are ordinary sizes for a weight.
    unit = float(info.smallest_subnormal)
    return jnp.where(jnp.abs(value) < float(info.tiny), jnp.round(value / unit) * unit, normal)


def sum_of_squares(scale: jax.Array, grads: list[jax.Array]) -> jax.Array:
    """Of `scale` times every value of `grads`, in the dtype of `scale`."""
    return sum((_squares(scale, grad) for grad in grads), jnp.zeros_like(scale))


@jax.jit  # So that the leaves of one shape are traced once.
def _squares(scale: jax.Array, grad: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(scale * grad.astype(scale.dtype)))
