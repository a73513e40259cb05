"""The three transforms: each chooses the rule for a step from the step's number."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.checks import Number, Scalar, number
from npujax._ops.adam.rule import Rule, clipping_scale, debias, make_rule, pytorch_rule
from npujax.optim._clipping import norm_over_limit, require_whole
from npujax.optim._optimizer import Optimizer, shows_its_settings
from npujax.optim._transform import Schedule, transform

# `optax.inject_hyperparams` stores every argument that is a Python number, defaults included. It
# passes over a NumPy scalar, so a state that was saved before `eps_root` existed keeps its tree.
_ZERO = np.float32(0)
_BERTS_LIMIT = checks.Default(1.0)


@shows_its_settings
def adam(
    learning_rate: Schedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    nesterov: bool = False,
    moment_dtype: DTypeLike | None = None,
    compensated: bool = False,
    eps_root: Number = _ZERO,
    lr_scale: Any = None,
) -> Optimizer:
    """`apply_adam` as a transform. Epsilon and Nesterov are TensorFlow's, not `optax.adam`'s.

    Args:
        learning_rate: A number, or an optax schedule, which is read at step 0 first.
        b1: The first moment's decay, from 0 to below 1.
        b2: The second moment's.
        eps: Added to the root of the uncorrected second moment.
        nesterov: Steps by `b1 * m' + (1 - b1) * grad` in place of `m'`.
        moment_dtype: None means at least float32. A float16 second moment underflows, and a
            bfloat16 one stops moving.
        compensated: Adds what rounding takes from one update to the next, for 16-bit parameters.
        eps_root: Added to the uncorrected second moment, inside the root. If it is positive,
            gradients through a step are finite.
        lr_scale: Each leaf's factor of the learning rate, for parameter groups: a tree of numbers,
            a prefix of one, or a function from the parameters to one.

    Returns:
        An optax transform, with `step` beside `init` and `update`.

    Raises:
        ValueError: A beta is out of range, a beta or an epsilon has only 16 bits, or `eps_root` is
            negative.
        TypeError: A number, flag or dtype is not one.

    Examples:
        >>> import jax.numpy as jnp
        >>> params, optimizer = jnp.ones(1), adam(0.1)
        >>> params, state = optimizer.step(jnp.array([5.0]), optimizer.init(params), params)
        >>> print(f"{params[0]:.4f}")
        0.9000
    """
    lr_at = _schedule("learning_rate", learning_rate)
    _refuse_16_bits(b2=b2, b1=b1, eps=eps, eps_root=eps_root)
    beta1, beta2 = _beta("b1", b1), _beta("b2", b2)
    epsilon, epsilon_root = number("eps", eps), _epsilon_root(eps_root)
    nesterov = checks.flag("nesterov", nesterov)

    def rule_at(completed: jax.Array, t: jax.Array, grads: list[jax.Array]) -> Rule:
        step_size, _ = debias(lr_at(completed), *_bias_corrections(beta1, beta2, t))
        return make_rule(
            step_size, beta1, beta2, epsilon, epsilon_root=epsilon_root, nesterov=nesterov
        )

    return transform(rule_at, moment_dtype, compensated, lr_scale=lr_scale)


@shows_its_settings
def adamw(
    learning_rate: Schedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    weight_decay: Schedule = 0.01,
    mask: Any = None,
    moment_dtype: DTypeLike | None = None,
    compensated: bool = False,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = True,
    max_grad_norm: Number | None = None,
    axis_name: Hashable | None = None,
    eps_root: Number = _ZERO,
    lr_scale: Any = None,
) -> Optimizer:
    """`apply_adam_w` as a transform: `torch.optim.AdamW`, with its default decay.

    Args:
        learning_rate: A number, or an optax schedule, which is read at step 0 first.
        b1: The first moment's decay, from 0 to below 1.
        b2: The second moment's.
        eps: Added to the root of the corrected second moment.
        weight_decay: A number or a schedule. With a Python 0, `update` needs no parameters.
        mask: The leaves that decay: a tree of booleans, a prefix of one, or a function from the
            parameters to one.
        moment_dtype: As in `adam`.
        compensated: As in `adam`.
        amsgrad: PyTorch's: divides by the running maximum of the uncorrected second moment.
            `optax.amsgrad` takes that of the corrected one.
        decoupled_weight_decay: False adds `weight_decay * param` to the clipped gradient instead,
            which is `torch.optim.Adam`.
        max_grad_norm: The whole tree's gradient norm is first clipped to this, unless it is None.
            The norm is taken in at least float32, and does not overflow.
        axis_name: Inside `shard_map`, the mesh axes over which the squared norm is summed.
            Clipping requires it if the gradients vary over the mesh. `()` is each device alone.
        eps_root: Added to the corrected second moment inside the root, as in optax. If it is
            positive, gradients through a step are finite.
        lr_scale: As in `adam`. Decoupled weight decay follows the scaled rate, as in PyTorch.

    Returns:
        An optax transform, with `step` beside `init` and `update`.

    Raises:
        ValueError: A beta is out of range, a beta or an epsilon has only 16 bits, `eps_root` is
            negative, or `max_grad_norm` is not positive.
        TypeError: A number, flag, dtype or axis name is not one.

    Examples:
        >>> import jax.numpy as jnp
        >>> params, optimizer = jnp.ones(1), adamw(0.1, weight_decay=0.5, max_grad_norm=1)
        >>> params, state = optimizer.step(jnp.array([5.0]), optimizer.init(params), params)
        >>> print(f"{params[0]:.4f} {state.mu[0]:.4f}")
        0.8500 0.1000
    """
    lr_at, decay_at = _schedule("learning_rate", learning_rate), _decay_schedule(weight_decay)
    _refuse_16_bits(b2=b2, b1=b1, eps=eps, eps_root=eps_root)
    beta1, beta2 = _beta("b1", b1), _beta("b2", b2)
    epsilon, epsilon_root = number("eps", eps), _epsilon_root(eps_root)
    decoupled = checks.flag("decoupled_weight_decay", decoupled_weight_decay)
    grad_scale_of = _clipping(max_grad_norm, axis_name)

    def rule_at(completed: jax.Array, t: jax.Array, grads: list[jax.Array]) -> Rule:
        return pytorch_rule(
            lr_at(completed),
            (beta1, beta2),
            _bias_corrections(beta1, beta2, t),
            epsilon,
            decay_at(completed),
            epsilon_root=epsilon_root,
            decoupled=decoupled,
            grad_scale=grad_scale_of(grads),
        )

    return transform(
        rule_at, moment_dtype, compensated, lr_scale=lr_scale, mask=mask, amsgrad=amsgrad
    )


@shows_its_settings
def bert_adam(
    learning_rate: Schedule,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-6,
    *,
    weight_decay: Schedule = 0.01,
    max_grad_norm: Number | None = _BERTS_LIMIT,
    correct_bias: bool = False,
    mask: Any = None,
    moment_dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
    compensated: bool = False,
    eps_root: Number = _ZERO,
    lr_scale: Any = None,
) -> Optimizer:
    """`bert_apply_adam` as a transform, after clipping the whole tree's gradient norm.

    Args:
        learning_rate: A number, or an optax schedule, which is read at step 0 first.
        b1: The first moment's decay, from 0 to below 1.
        b2: The second moment's.
        eps: Added to the root of the uncorrected second moment.
        weight_decay: As in `adamw`.
        max_grad_norm: As in `adamw`. Here it is the threshold, and no mere switch. It must be
            passed if a wrapper such as `optax.multi_transform` hides some of the parameters.
        correct_bias: The operator's mode 1, with Adam's usual step size. It still clips.
        mask: As in `adamw`.
        moment_dtype: As in `adam`.
        axis_name: As in `adamw`.
        compensated: As in `adam`.
        eps_root: As in `adam`.
        lr_scale: As in `adamw`.

    Returns:
        An optax transform, with `step` beside `init` and `update`.

    Raises:
        ValueError: A beta is out of range, a beta or an epsilon has only 16 bits, `eps_root` is
            negative, or `max_grad_norm` is not positive.
        TypeError: A number, flag, dtype or axis name is not one.

    Examples:
        >>> import jax.numpy as jnp
        >>> params, optimizer = jnp.ones(1), bert_adam(0.1, weight_decay=0)
        >>> updates, state = optimizer.update(jnp.array([8.0]), optimizer.init(params))
        >>> print(f"{updates[0]:.4f}")
        -0.3162
    """
    lr_at, decay_at = _schedule("learning_rate", learning_rate), _decay_schedule(weight_decay)
    _refuse_16_bits(b2=b2, b1=b1, eps=eps, eps_root=eps_root)
    beta1, beta2 = _beta("b1", b1), _beta("b2", b2)
    epsilon, epsilon_root = number("eps", eps), _epsilon_root(eps_root)
    corrected = checks.flag("correct_bias", correct_bias)
    grad_scale_of = _clipping(max_grad_norm, axis_name)

    def rule_at(completed: jax.Array, t: jax.Array, grads: list[jax.Array]) -> Rule:
        step_size = lr = lr_at(completed)
        if corrected:
            step_size, _ = debias(lr, *_bias_corrections(beta1, beta2, t))
        decay = decay_at(completed)
        return make_rule(
            step_size,
            beta1,
            beta2,
            epsilon,
            epsilon_root=epsilon_root,
            decay=None if decay is None else lr * decay,
            grad_scale=grad_scale_of(grads),
        )

    return transform(
        rule_at,
        moment_dtype,
        compensated,
        lr_scale=lr_scale,
        mask=mask,
        clips_by_default=max_grad_norm is _BERTS_LIMIT,
    )


def _schedule(name: str, value: Schedule) -> Callable[[jax.Array], Scalar]:
    if callable(value):
        return lambda completed: number(name, value(completed))
    number(name, value)
    # Converted at each step, where x64 may be on or off.
    return lambda completed: number(name, value)


def _decay_schedule(weight_decay: Schedule) -> Callable[[jax.Array], Scalar | None]:
    """It gives None for a constant 0, with which the parameters are not read."""
    if not callable(weight_decay):
        decay = number("weight_decay", weight_decay)
        if isinstance(decay, float) and decay == 0:
            return lambda completed: None
    return _schedule("weight_decay", weight_decay)


def _clipping(max_grad_norm: Number | None, axis_name: Any) -> Callable[[list[jax.Array]], Scalar]:
    """From the gradients' leaves, their factor."""
    axes = checks.mesh_axes(axis_name)
    if max_grad_norm is None:
        return lambda grads: 1.0
    rule = "max_grad_norm must be positive, or None for no clipping"
    limit = checks.require(number("max_grad_norm", max_grad_norm), lambda limit: limit > 0, rule)

    def grad_scale_of(grads: list[jax.Array]) -> Scalar:
        if axis_name is None:
            require_whole(grads)
        scale = clipping_scale(norm_over_limit(grads, limit, axes), enabled=True)
        return jnp.where(jnp.isnan(limit), jnp.nan, scale) if checks.is_traced(limit) else scale

    return grad_scale_of


def _refuse_16_bits(**numbers: Number) -> None:
    """In bfloat16 0.999 is 1, and in float16 1e-8 is 0. The dtype shows even if it is traced."""
    for name, value in numbers.items():
        dtype = getattr(value, "dtype", None)
        if dtype in checks.FLOATS and np.dtype(dtype).itemsize == 2:
            raise ValueError(
                f"{name} must have at least 32 bits, got {dtype}; with 16-bit parameters,"
                " inject_hyperparams needs hyperparam_dtype=jnp.float32"
            )


def _epsilon_root(value: Number) -> Scalar:
    rule = "eps_root must be at least 0"
    return checks.require(number("eps_root", value), lambda root: root >= 0, rule)


def _beta(name: str, value: Number) -> Scalar:
    rule = f"{name} must be at least 0 and below 1"
    return checks.require(number(name, value), lambda beta: (beta >= 0) & (beta < 1), rule)


def _bias_corrections(beta1: Scalar, beta2: Scalar, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each `1 - beta ** t`, without the cancellation that costs early steps half their digits."""
    t = t.astype(float)
    return -jnp.expm1(t * jnp.log1p(beta1 - 1)), -jnp.expm1(t * jnp.log1p(beta2 - 1))
