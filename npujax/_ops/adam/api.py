"""The Adam family: three ways to choose the coefficients of one step."""

from functools import partial
from typing import Any

import jax

from npujax._core import checks
from npujax._core.checks import Array, Number
from npujax._ops.adam.passes import adam_step
from npujax._ops.adam.rule import Decay, Rule, adam_rule, adam_w_rule, bert_rule

State = tuple[jax.Array, jax.Array, jax.Array]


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
    """One Adam step, with TensorFlow's placement of epsilon. Returns the new `(var, m, v)`.

        m'   = beta1 * m + (1 - beta1) * grad
        v'   = beta2 * v + (1 - beta2) * grad * grad
        lr_t = lr * sqrt(1 - beta2_power) / (1 - beta1_power)
        var' = var - lr_t * n / (sqrt(v') + epsilon)

    `n` is `m'`, or `beta1 * m' + (1 - beta1) * grad` with `use_nesterov`. The powers are
    `beta ** t`, with `t` counted from 1. The arrays have one shape, and each keeps its dtype.

    >>> import jax.numpy as jnp
    >>> var, zero = jnp.ones(2), jnp.zeros(2)
    >>> grad = jnp.array([3.0, -3.0])
    >>> var, m, v = apply_adam(var, zero, zero, grad, lr=0.1, beta1_power=0.9, beta2_power=0.999)
    >>> print(f"{var[0]:.4f} {var[1]:.4f}")
    0.9000 1.1000
    """
    checks.alike(var=var, m=m, v=v, grad=grad)
    rule = adam_rule(lr, beta1_power, beta2_power, beta1, beta2, epsilon, use_nesterov)
    return apply_rule(var, m, v, grad, rule)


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
    global_grad_norm: Number = 0.0,
    step_size: Number | None = None,
    adam_mode: int = 0,
) -> State:
    """One BERT-Adam step, without bias correction. Returns the new `(var, m, v)`.

    With `m'` and `v'` as in `apply_adam` and `u = m' / (sqrt(v') + epsilon)`:

        adam_mode=0 (BERT):   var' = var - lr * (u + weight_decay * var)
        adam_mode=1 (mBART):  var' = var - step_size * u - lr * weight_decay * var

    Mode 0 first divides `grad` by `global_grad_norm` if `max_grad_norm > 0` and
    `1 < global_grad_norm < inf`: `max_grad_norm` is a switch, and the threshold is always 1.
    Mode 1 never clips. `step_size=None` means `lr`.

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
    return apply_rule(var, m, v, grad, rule)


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
    """One step of `torch.optim.AdamW`. Returns the new `(var, m, v)`.

    With `m'` and `v'` as in `apply_adam`, from `-grad` if `maximize`:

        var' = var * (1 - lr * weight_decay)
               - lr * m' / (1 - beta1_power * beta1)
                 / (sqrt(v' / (1 - beta2_power * beta2)) + epsilon)

    Unlike `apply_adam`'s, these powers are the previous step's: 1 at the first step.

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
