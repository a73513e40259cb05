"""The three transforms: each chooses the rule for a step from the step's number."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.checks import Number, Scalar, number
from npujax._ops.adam.rule import Rule, clipping_scale, debias, make_rule, pytorch_rule
from npujax.optim._clipping import norm_over_limit
from npujax.optim._transform import LearningRate, Optimizer, transform


def adam(
    learning_rate: LearningRate,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    nesterov: bool = False,
    moment_dtype: DTypeLike | None = None,
    compensated: bool = False,
) -> Optimizer:
    """`apply_adam` as a transform. Epsilon and Nesterov are TensorFlow's, not `optax.adam`'s.

    >>> params, optimizer = jnp.ones(1), adam(0.1)
    >>> params, state = optimizer.step(jnp.array([5.0]), optimizer.init(params), params)
    >>> print(f"{params[0]:.4f}")
    0.9000
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    nesterov = checks.flag("nesterov", nesterov)

    def rule_at(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        step_size, _ = debias(lr, _bias_correction(beta1, t), _bias_correction(beta2, t))
        return make_rule(step_size, beta1, beta2, epsilon, nesterov=nesterov)

    return transform(rule_at, learning_rate, moment_dtype, compensated)


def adamw(
    learning_rate: LearningRate,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    weight_decay: Number = 0.01,
    mask: Any = None,
    moment_dtype: DTypeLike | None = None,
    compensated: bool = False,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = True,
) -> Optimizer:
    """`apply_adam_w` as a transform: `torch.optim.AdamW`, with its default decay.

    `mask` picks the leaves that decay: a tree of booleans (or a prefix of one), or a function from
    the parameters to such a tree. `amsgrad` is PyTorch's: it divides by the running maximum of the
    uncorrected second moment. `decoupled_weight_decay=False` adds `weight_decay * param` to the
    gradient instead, which is `torch.optim.Adam`.
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    decay = number("weight_decay", weight_decay)
    decoupled = checks.flag("decoupled_weight_decay", decoupled_weight_decay)

    def rule_at(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        corrections = _bias_correction(beta1, t), _bias_correction(beta2, t)
        return pytorch_rule(lr, (beta1, beta2), corrections, epsilon, decay, decoupled=decoupled)

    return transform(rule_at, learning_rate, moment_dtype, compensated, mask=mask, amsgrad=amsgrad)


def bert_adam(
    learning_rate: LearningRate,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-6,
    *,
    weight_decay: Number = 0.01,
    max_grad_norm: Number | None = 1.0,
    correct_bias: bool = False,
    mask: Any = None,
    moment_dtype: DTypeLike | None = None,
    axis_name: Hashable | None = None,
    compensated: bool = False,
) -> Optimizer:
    """`bert_apply_adam` as a transform, after clipping the whole tree's gradient norm.

    `max_grad_norm` is the threshold, and `None` turns clipping off. Inside `shard_map`, the squared
    norm is summed over `axis_name`. `correct_bias=True` is the operator's mode 1 with Adam's usual
    step size, and still clips. `mask` is as in `adamw`.
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    decay = number("weight_decay", weight_decay)
    corrected = checks.flag("correct_bias", correct_bias)
    axes = _axes(axis_name)
    limit = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm)
    if limit is not None and not checks.is_traced(limit) and not float(limit) > 0:
        raise ValueError(f"max_grad_norm must be positive, or None for no clipping, got {limit}")

    def rule_at(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        step_size = lr
        if corrected:
            step_size, _ = debias(lr, _bias_correction(beta1, t), _bias_correction(beta2, t))
        grad_scale: Scalar = 1.0
        if limit is not None:
            grad_scale = clipping_scale(norm_over_limit(grads, limit, axes), enabled=limit > 0)
        return make_rule(step_size, beta1, beta2, epsilon, decay=lr * decay, grad_scale=grad_scale)

    return transform(rule_at, learning_rate, moment_dtype, compensated, mask=mask)


def _beta(name: str, value: Number) -> Scalar:
    beta = number(name, value)
    if not checks.is_traced(beta) and not 0 <= float(beta) < 1:
        message = f"{name} must be at least 0 and below 1, got {beta}"
        if isinstance(value, jax.Array) and value.dtype.itemsize == 2:
            message += (
                "; with 16-bit parameters, inject_hyperparams needs hyperparam_dtype=jnp.float32"
            )
        raise ValueError(message)
    return beta


def _axes(axis_name: Any) -> tuple[Hashable, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, list | tuple) else (axis_name,)
    # `psum` would take an integer for an axis of the array.
    if not all(isinstance(axis, Hashable) and not isinstance(axis, int) for axis in axes):
        raise TypeError(f"axis_name must name one mesh axis or several, got {axis_name!r}")
    return () if axis_name is None else axes


def _bias_correction(beta: Scalar, t: jax.Array) -> jax.Array:
    """`1 - beta ** t`, without the cancellation that costs early steps half their digits."""
    return -jnp.expm1(t.astype(float) * jnp.log1p(beta - 1))
