"""The Adam family: three ways to choose the coefficients of one step."""

import math

from npujax import _checks
from npujax._checks import Array, Number, number
from npujax._ops._adam_step import Rule, State, clip_gain, debias, step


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
    _checks.alike(var=var, m=m, v=v, grad=grad)
    size, _ = debias(
        number("lr", lr),
        1 - number("beta1_power", beta1_power),
        1 - number("beta2_power", beta2_power),
    )
    rule = Rule.of(size, number("beta1", beta1), number("beta2", beta2), number("epsilon", epsilon))
    return step(var, m, v, grad, rule, nesterov=_checks.flag("use_nesterov", use_nesterov))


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
    _checks.alike(var=var, m=m, v=v, grad=grad)
    mode = _checks.static_number("adam_mode", adam_mode)
    if mode not in (0, 1):
        raise ValueError(f"adam_mode must be 0 (BERT) or 1 (mBART), got {adam_mode}")
    rate = number("lr", lr)
    size = rate if step_size is None else number("step_size", step_size)
    switch = number("max_grad_norm", max_grad_norm)
    norm = number("global_grad_norm", global_grad_norm)
    rule = Rule.of(
        size if mode else rate,
        number("beta1", beta1),
        number("beta2", beta2),
        number("epsilon", epsilon),
        decay=rate * number("weight_decay", weight_decay),
        gain=None if mode else clip_gain(norm, enabled=switch > 0),
    )
    return step(var, m, v, grad, rule)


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
    _checks.alike(var=var, m=m, v=v, grad=grad)
    rule = adam_w_rule(lr, beta1_power, beta2_power, beta1, beta2, epsilon, weight_decay, maximize)
    return step(var, m, v, grad, rule)


def adam_w_rule(
    lr: Number,
    beta1_power: Number,
    beta2_power: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    weight_decay: Number,
    maximize: bool,
) -> Rule:
    """`apply_adam_w`'s coefficients, which `compat` also uses for AMSGrad."""
    b1, b2 = number("beta1", beta1), number("beta2", beta2)
    p1, p2 = number("beta1_power", beta1_power), number("beta2_power", beta2_power)
    for name, power in ("beta1_power", p1), ("beta2_power", p2):
        if isinstance(power, float) and math.isinf(power):
            raise ValueError(f"{name} must be finite, got {power}")
    # `1 - power * beta`, arranged so that a traced float32 power does not narrow beta first.
    return Rule.of_adam_w(
        number("lr", lr),
        b1,
        b2,
        number("epsilon", epsilon),
        number("weight_decay", weight_decay),
        share1=(1 - p1) + p1 * (1 - b1),
        share2=(1 - p2) + p2 * (1 - b2),
    )._replace(gain=-1.0 if _checks.flag("maximize", maximize) else None)
