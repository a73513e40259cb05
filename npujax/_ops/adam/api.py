"""The Adam family: three ways to choose the coefficients of one step."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._core.wrapped import takes_wrapped_arrays
from npujax._ops.adam.passes import adam_step
from npujax._ops.adam.rule import Decay, Rule, adam_rule, adam_w_rule, bert_rule

State = tuple[jax.Array, jax.Array, jax.Array]
_NO_NORM = checks.Default(0.0)


@takes_wrapped_arrays
def apply_adam(
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    *,
    lr: Number,
    beta1_power: Number,
    beta2_power: Number,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    epsilon: Number = 1e-8,
    use_nesterov: bool = False,
) -> State:
    """One Adam step, with TensorFlow's placement of epsilon.

        m'   = beta1 * m + (1 - beta1) * grad
        v'   = beta2 * v + (1 - beta2) * grad * grad
        lr_t = lr * sqrt(1 - beta2_power) / (1 - beta1_power)
        var' = var - lr_t * m' / (sqrt(v') + epsilon)

    Powers of 1 and a negative `v` do not raise: `var'` is what IEEE arithmetic gives, and the
    moments are right.

    Args:
        var: The parameter. The four arrays have one shape, and any float dtypes.
        m: The first moment.
        v: The second moment. In float16 it underflows.
        grad: The gradient.
        lr: The learning rate.
        beta1_power: `beta1 ** t`, with the step `t` counted from 1.
        beta2_power: `beta2 ** t`.
        beta1: The first moment's decay.
        beta2: The second moment's.
        epsilon: Added to the root.
        use_nesterov: Steps by `beta1 * m' + (1 - beta1) * grad` in place of `m'`.

    Returns:
        The new `(var, m, v)`, each in its input's dtype.

    Raises:
        ValueError: The arrays differ in shape.
        TypeError: An argument is not an array of floats, or not a number.

    Examples:
        >>> import jax.numpy as jnp
        >>> var, zero = jnp.ones(2), jnp.zeros(2)
        >>> grad = jnp.array([3.0, -3.0])
        >>> powers = {"beta1_power": 0.9, "beta2_power": 0.999}
        >>> var, m, v = apply_adam(var, zero, zero, grad, lr=0.1, **powers)
        >>> print(f"{var[0]:.4f} {var[1]:.4f}")
        0.9000 1.1000
    """
    checks.alike(var=var, m=m, v=v, grad=grad)
    rule = adam_rule(lr, beta1_power, beta2_power, beta1, beta2, epsilon, use_nesterov)
    return apply_rule(var, m, v, grad, rule)


@takes_wrapped_arrays
def bert_apply_adam(
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    *,
    lr: Number,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    epsilon: Number = 1e-6,
    weight_decay: Number = 0.0,
    max_grad_norm: Number = -1.0,
    global_grad_norm: Number = _NO_NORM,
    step_size: Number | None = None,
    adam_mode: int = 0,
) -> State:
    """One BERT-Adam step, without bias correction.

    With `m'` and `v'` as in `apply_adam` and `u = m' / (sqrt(v') + epsilon)`:

        adam_mode=0 (BERT):   var' = var - lr * (u + weight_decay * var)
        adam_mode=1 (mBART):  var' = var - step_size * u - lr * weight_decay * var

    The other arguments are those of `npujax.apply_adam`.

    Args:
        weight_decay: The rate of decay.
        max_grad_norm: 1 makes mode 0 clip, and 0 or less turns clipping off. For another threshold
            `c`, pass 1 here and `norm / c` as `global_grad_norm`.
        global_grad_norm: The norm of all the parameters' gradients, which clipping requires. It
            divides `grad`, if it is finite and above 1.
        step_size: None means `lr`, and mode 0 ignores it. For bias correction, pass
            `lr * sqrt(1 - beta2**t) / (1 - beta1**t)`.
        adam_mode: 0 or 1, and static. Mode 1 never clips.

    Returns:
        The new `(var, m, v)`, each in its input's dtype.

    Raises:
        ValueError: The arrays differ in shape, or the mode is another. `max_grad_norm` is positive
            and not 1, or is 1 without a `global_grad_norm`; a traced one then gives NaN.
        TypeError: An argument is not an array of floats, or not a number.

    Examples:
        >>> import jax.numpy as jnp
        >>> var, zero = jnp.ones(1), jnp.zeros(1)
        >>> var, m, v = bert_apply_adam(
        ...     var, zero, zero, jnp.array([8.0]), lr=0.1, max_grad_norm=1, global_grad_norm=8
        ... )
        >>> print(f"{var[0]:.4f} {m[0]:.4f}")
        0.6838 0.1000
    """
    checks.alike(var=var, m=m, v=v, grad=grad)
    rule = bert_rule(
        lr,
        beta1,
        beta2,
        epsilon,
        weight_decay,
        max_grad_norm,
        global_grad_norm,
        step_size,
        adam_mode,
    )
    rule = _with_checked_threshold(rule, max_grad_norm, has_norm=global_grad_norm is not _NO_NORM)
    return apply_rule(var, m, v, grad, rule)


def _with_checked_threshold(rule: Rule, max_grad_norm: Number, has_norm: bool) -> Rule:
    """Ascend takes `max_grad_norm` for a mere switch. Here it must mean what its name says."""
    threshold = checks.number("max_grad_norm", max_grad_norm)
    if checks.is_traced(threshold):
        is_misleading = (threshold > 0) & ((threshold != 1) | (not has_norm))
        grad_scale = jnp.where(is_misleading, jnp.nan, rule.coefficients.grad_scale)
        return rule._replace(coefficients=rule.coefficients._replace(grad_scale=grad_scale))
    limit = float(threshold)
    if limit > 0 and limit != 1:
        raise ValueError(
            f"max_grad_norm must be 1, or at most 0 for no clipping, got {limit}. To clip at"
            f" {limit}, pass max_grad_norm=1 and global_grad_norm=norm / {limit}"
        )
    if limit == 1 and not has_norm:
        raise ValueError(
            "max_grad_norm=1 needs global_grad_norm, the norm of all the gradients together:"
            " pass global_grad_norm=optax.tree.norm(grads)"
        )
    return rule


@takes_wrapped_arrays
def apply_adam_w(
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    *,
    lr: Number,
    beta1_power: Number,
    beta2_power: Number,
    beta1: Number = 0.9,
    beta2: Number = 0.999,
    epsilon: Number = 1e-8,
    weight_decay: Number = 0.01,
    maximize: bool = False,
) -> State:
    """One step of `torch.optim.AdamW`.

    With `m'` and `v'` as in `apply_adam`:

        var' = var * (1 - lr * weight_decay)
               - lr * m' / (1 - beta1_power * beta1)
                 / (sqrt(v' / (1 - beta2_power * beta2)) + epsilon)

    The other arguments are those of `npujax.apply_adam`.

    Args:
        beta1_power: Unlike `apply_adam`'s, it is the **previous** step's power: 1 at the first
            step.
        beta2_power: The same for `beta2`.
        weight_decay: The rate of decay.
        maximize: Takes `-grad` for the gradient.

    Returns:
        The new `(var, m, v)`, each in its input's dtype.

    Raises:
        ValueError: The arrays differ in shape, or a power is infinite.
        TypeError: An argument is not an array of floats, or not a number.

    Examples:
        >>> import jax.numpy as jnp
        >>> var, zero = jnp.ones(1), jnp.zeros(1)
        >>> var, m, v = apply_adam_w(var, zero, zero, var, lr=0.1, beta1_power=1, beta2_power=1)
        >>> print(f"{var[0]:.4f}")
        0.8990
    """
    checks.alike(var=var, m=m, v=v, grad=grad)
    rule = adam_w_rule(lr, beta1_power, beta2_power, beta1, beta2, epsilon, weight_decay, maximize)
    return apply_rule(var, m, v, grad, rule)


def apply_rule(
    var: Array, m: Array, v: Array, grad: Array, rule: Rule, v_max: Array | None = None
) -> Any:
    """`(var', m', v')` from checked arrays, and then AMSGrad's `v_max'` if that is given."""
    coefficients = rule.coefficients.pack(checks.compute_dtype(var, m, v, grad, v_max))
    return step(var, m, v, grad, coefficients, v_max, None, rule.nesterov, rule.decay_mode)


# Inlined while tracing, so that the dispatch sees which of the caller's arrays were donated. Where
# JAX has `Inline`, True means a later time.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


@partial(jax.jit, static_argnames=("nesterov", "decay_mode"), inline=_INLINE)
def step(
    var: jax.Array,
    m: jax.Array,
    v: jax.Array,
    grad: jax.Array,
    coefficients: jax.Array,
    v_max: jax.Array | None,
    compensation: jax.Array | None,
    nesterov: bool,
    decay_mode: Decay,
) -> tuple[jax.Array, ...]:
    return adam_step(
        var, m, v, grad, coefficients, v_max, compensation, nesterov=nesterov, decay_mode=decay_mode
    )
