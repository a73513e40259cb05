"""Every Adam operator and transform is one step, with other coefficients. They are chosen here."""

import math
from enum import IntEnum
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._core.checks import Array, Number, Scalar, number


class Coefficients(NamedTuple):
    """The numbers of one step. They travel as one array in this order, which cpu.cc repeats.

    g    = grad_scale * grad
    m'   = beta1 * m + one_minus_beta1 * g
    v'   = beta2 * v + one_minus_beta2 * g * g
    var' = var - step_size * m' / (sqrt(v' + epsilon_root) + epsilon) - decay * var
    """

    step_size: Scalar
    beta1: Scalar
    one_minus_beta1: Scalar
    beta2: Scalar
    one_minus_beta2: Scalar
    epsilon: Scalar
    epsilon_root: Scalar
    decay: Scalar
    grad_scale: Scalar

    def pack(self, dtype: np.dtype) -> Array:
        return checks.pack(self, dtype)

    @classmethod
    def unpack(cls, packed: jax.Array) -> Self:
        return cls(*jnp.unstack(packed))


class Decay(IntEnum):
    """Where `decay * var` goes. cpu.cc repeats these."""

    NONE = 0  # It is left out: `0 * var` would turn an infinity into NaN.
    DECOUPLED = 1  # Into `var'`, as above.
    L2 = 2  # Into `g` instead.


class Rule(NamedTuple):
    coefficients: Coefficients
    decay_mode: Decay
    nesterov: bool  # `beta1 * m' + one_minus_beta1 * g` takes the place of `m'` in the last line.


def make_rule(
    step_size: Scalar,
    beta1: Scalar,
    beta2: Scalar,
    epsilon: Scalar,
    *,
    epsilon_root: Scalar = 0.0,
    decay: Scalar | None = None,
    grad_scale: Scalar = 1.0,
    nesterov: bool = False,
) -> Rule:
    # `1 - beta` is formed here, before narrowing: `1 - float32(0.999)` is off by 1.3e-5.
    rate = 0.0 if decay is None else decay
    coefficients = Coefficients(
        step_size, beta1, 1 - beta1, beta2, 1 - beta2, epsilon, epsilon_root, rate, grad_scale
    )
    return Rule(coefficients, Decay.NONE if decay is None else Decay.DECOUPLED, nesterov)


def with_scaled_rate(rule: Rule, factor: Scalar) -> Rule:
    """The rule for `factor` times the learning rate, which decoupled decay follows too."""
    if isinstance(factor, float) and factor == 1:
        return rule
    old = rule.coefficients
    decay = factor * old.decay if rule.decay_mode == Decay.DECOUPLED else old.decay
    return rule._replace(coefficients=old._replace(step_size=factor * old.step_size, decay=decay))


def debias(lr: Scalar, bias_correction1: Scalar, bias_correction2: Scalar) -> tuple[Scalar, Scalar]:
    """The corrected step size, and AdamW's factor for epsilon. A correction is `1 - beta ** t`.

    sqrt(v / c) + eps = (sqrt(v) + eps * sqrt(c)) / sqrt(c), so sqrt(c) folds into the step size and
    into epsilon. TensorFlow's Adam leaves it out of epsilon.
    """
    sqrt: Any = jnp.sqrt if isinstance(bias_correction2, jax.Array) else np.sqrt
    with np.errstate(all="ignore"):  # Powers of 1 give what IEEE gives, and never raise.
        root = sqrt(bias_correction2)
        return lr * root / bias_correction1, root


def pytorch_rule(
    lr: Scalar,
    betas: tuple[Scalar, Scalar],
    bias_corrections: tuple[Scalar, Scalar],
    epsilon: Scalar,
    weight_decay: Scalar | None,
    *,
    epsilon_root: Scalar = 0.0,
    decoupled: bool = True,
    grad_scale: Scalar = 1.0,
) -> Rule:
    """A step of `torch.optim.AdamW` or, if the decay is not `decoupled`, of `torch.optim.Adam`."""
    bias_correction1, bias_correction2 = bias_corrections
    step_size, epsilon_factor = debias(lr, bias_correction1, bias_correction2)
    rule = make_rule(
        step_size,
        *betas,
        epsilon * epsilon_factor,
        epsilon_root=epsilon_root * bias_correction2,
        decay=lr * weight_decay if decoupled and weight_decay is not None else weight_decay,
        grad_scale=grad_scale,
    )
    return rule if decoupled or weight_decay is None else rule._replace(decay_mode=Decay.L2)


def clipping_scale(ratio: Scalar, enabled: bool | jax.Array) -> Scalar:
    """What scales a gradient down to its limit, when its norm is `ratio` times that limit."""
    clips = enabled & (ratio > 1) & (ratio < np.inf)
    if isinstance(clips, bool):
        return 1 / ratio if clips else 1.0
    return 1 / jnp.where(clips, ratio, 1.0)


def adam_rule(
    lr: Number,
    beta1_power: Number,
    beta2_power: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    use_nesterov: bool,
) -> Rule:
    bias_correction1 = 1 - number("beta1_power", beta1_power)
    bias_correction2 = 1 - number("beta2_power", beta2_power)
    step_size, _ = debias(number("lr", lr), bias_correction1, bias_correction2)
    return make_rule(
        step_size,
        number("beta1", beta1),
        number("beta2", beta2),
        number("epsilon", epsilon),
        nesterov=checks.flag("use_nesterov", use_nesterov),
    )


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
    rate, b1, b2 = number("lr", lr), number("beta1", beta1), number("beta2", beta2)
    bias_correction1 = _next_correction("beta1_power", beta1_power, b1)
    bias_correction2 = _next_correction("beta2_power", beta2_power, b2)
    return pytorch_rule(
        rate,
        (b1, b2),
        (bias_correction1, bias_correction2),
        number("epsilon", epsilon),
        number("weight_decay", weight_decay),
        grad_scale=-1.0 if checks.flag("maximize", maximize) else 1.0,
    )


def _next_correction(name: str, previous_power: Number, beta: Scalar) -> Scalar:
    """`1 - power * beta`, arranged so that a traced float32 power does not narrow beta first."""
    power = number(name, previous_power)
    if isinstance(power, float) and math.isinf(power):
        raise ValueError(f"{name} must be finite, got {power}")
    return (1 - power) + power * (1 - beta)


def bert_rule(
    lr: Number,
    beta1: Number,
    beta2: Number,
    epsilon: Number,
    weight_decay: Number,
    max_grad_norm: Number,
    global_grad_norm: Number,
    step_size: Number | None,
    adam_mode: int,
) -> Rule:
    mode = checks.static_number("adam_mode", adam_mode)
    if mode not in (0, 1):
        raise ValueError(f"adam_mode must be 0 (BERT) or 1 (mBART), got {adam_mode}")
    is_mbart = mode == 1
    rate = number("lr", lr)
    mbart_step_size = rate if step_size is None else number("step_size", step_size)
    clipping_is_on = number("max_grad_norm", max_grad_norm) > 0
    norm = number("global_grad_norm", global_grad_norm)
    return make_rule(
        mbart_step_size if is_mbart else rate,
        number("beta1", beta1),
        number("beta2", beta2),
        number("epsilon", epsilon),
        decay=rate * number("weight_decay", weight_decay),
        grad_scale=1.0 if is_mbart else clipping_scale(norm, clipping_is_on),
    )
