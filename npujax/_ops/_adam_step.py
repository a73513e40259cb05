"""The arithmetic that every Adam operator and transform shares."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npujax import _checks
from npujax._checks import Array, Scalar

State = tuple[jax.Array, jax.Array, jax.Array]


class Rule(NamedTuple):
    """The coefficients of one step. A term whose coefficient is None is left out.

    g      = gain * grad
    m'     = beta1 * m + rest1 * g
    v'     = beta2 * v + rest2 * g * g
    update = -(size * m' / (sqrt(v') + epsilon) + decay * var)
    """

    size: Scalar
    beta1: Scalar
    rest1: Scalar
    beta2: Scalar
    rest2: Scalar
    epsilon: Scalar
    decay: Scalar | None
    gain: Scalar | None

    @classmethod
    def of(
        cls,
        size: Scalar,
        beta1: Scalar,
        beta2: Scalar,
        epsilon: Scalar,
        decay: Scalar | None = None,
        gain: Scalar | None = None,
    ) -> Self:
        # `1 - beta` is formed here, before narrowing: `1 - float32(0.999)` is off by 1.3e-5.
        return cls(size, beta1, 1 - beta1, beta2, 1 - beta2, epsilon, decay, gain)

    @classmethod
    def of_adam_w(
        cls,
        lr: Scalar,
        beta1: Scalar,
        beta2: Scalar,
        epsilon: Scalar,
        weight_decay: Scalar,
        share1: Scalar,
        share2: Scalar,
    ) -> Self:
        """AdamW adds epsilon after debiasing `v`, which is to add a smaller one before."""
        size, root = debias(lr, share1, share2)
        return cls.of(size, beta1, beta2, epsilon * root, decay=lr * weight_decay)

    def packed(self, wide: np.dtype) -> "Packed":
        return _checks.pack([c for c in self if c is not None], wide), self.decay is not None


# The coefficients that are not None, and whether `decay` is among them.
Packed = tuple[Array, bool]


def debias(lr: Scalar, share1: Scalar, share2: Scalar) -> tuple[Scalar, Scalar]:
    """The bias-corrected step size, and `sqrt(share2)`. Each share is `1 - beta ** t`."""
    with np.errstate(all="ignore"):  # Powers of 1 give what IEEE gives, and never raise.
        root = jnp.sqrt(share2) if isinstance(share2, jax.Array) else np.sqrt(share2)
        return lr * root / share1, root


def clip_gain(ratio: Scalar, enabled: bool | jax.Array) -> Scalar:
    """What scales a gradient down to its limit, when its norm is `ratio` times that limit."""
    clip = enabled & (ratio > 1) & (ratio < np.inf)
    if isinstance(clip, bool):
        return 1 / ratio if clip else 1.0
    return 1 / jnp.where(clip, ratio, 1.0)


def step(
    var: Array,
    m: Array,
    v: Array,
    grad: Array,
    rule: Rule,
    *,
    v_max: Array | None = None,
    nesterov: bool = False,
) -> State:
    """`(var', m', v')` from checked arrays. `v_max` is AMSGrad's maximum."""
    packed = rule.packed(_checks.wide_dtype(var, m, v, grad, v_max))
    return _step(var, m, v, grad, v_max, *packed, nesterov, False)


def step_as_update(
    var: Array | None, m: Array, v: Array, grad: Array, packed: Packed, nesterov: bool
) -> State:
    """`(update, m', v')`. The update has `grad`'s dtype, and no decay without `var`."""
    return _step(var, m, v, grad, None, *packed, nesterov, True)


@partial(jax.jit, static_argnums=(6, 7, 8))
def _step(
    var: jax.Array,
    m: jax.Array,
    v: jax.Array,
    grad: jax.Array,
    v_max: jax.Array | None,
    coefficients: jax.Array,
    has_decay: bool,
    nesterov: bool,
    as_update: bool,
) -> State:
    wide, given = coefficients.dtype, iter(jnp.unstack(coefficients))
    rule = Rule._make(
        None if f == "decay" and not has_decay else next(given, None) for f in Rule._fields
    )

    def scaled(grad: jax.Array) -> jax.Array:
        return grad.astype(wide) if rule.gain is None else rule.gain * grad.astype(wide)

    def moments(m: jax.Array, v: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
        g = scaled(grad)
        return (
            rule.beta1 * m.astype(wide) + rule.rest1 * g,
            rule.beta2 * v.astype(wide) + rule.rest2 * g * g,
        )

    def stored(new_m: jax.Array, new_v: jax.Array) -> tuple[jax.Array, jax.Array]:
        return new_m.astype(m.dtype), new_v.astype(v.dtype)

    def moved(new_m: jax.Array, new_v: jax.Array) -> jax.Array:
        top, square = new_m.astype(wide), new_v.astype(wide)
        if nesterov:
            top = rule.beta1 * top + rule.rest1 * scaled(grad)
        if v_max is not None:
            square = jnp.maximum(v_max.astype(wide), square)
        update = -rule.size * top / (jnp.sqrt(square) + rule.epsilon)
        if rule.decay is not None and var is not None:
            update -= rule.decay * var.astype(wide)
        if as_update:
            return update.astype(grad.dtype)
        return (var.astype(wide) + update).astype(var.dtype)

    def together() -> State:
        new = moments(m, v, grad)
        return moved(*new), *stored(*new)

    # On the CPU each output is a loop of its own. With narrow moments, `together` makes XLA keep
    # copies of them for `var`'s loop. Putting the loops in order avoids that.
    def moments_first() -> State:
        new_m, new_v = lax.optimization_barrier(stored(*moments(m, v, grad)))
        return moved(new_m, new_v), new_m, new_v

    def var_first() -> State:
        result, *old = lax.optimization_barrier((moved(*moments(m, v, grad)), m, v, grad))
        return result, *stored(*moments(*old))

    narrow = {m.dtype, v.dtype} - {wide}
    if not narrow:
        return together()
    # Only bfloat16 may be read back as stored: a float16 `v` underflows.
    in_order = moments_first if narrow == {np.dtype(jnp.bfloat16)} else var_first
    return lax.platform_dependent(cpu=in_order, default=together)
