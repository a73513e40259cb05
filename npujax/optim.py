"""The Adam operators as optax transforms.

Each works on any pytree of float arrays. Its state is `optax.ScaleByAdamState`, whose moments are
at least float32 unless `moment_dtype` says otherwise, and its updates have the gradients' dtype.
With `compensated=True` the state is `CompensatedState`, and what rounding takes from one update is
added to the next.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from npujax import _checks
from npujax._checks import Number, Scalar, number
from npujax._ops._adam_step import Rule, clip_gain, debias
from npujax._ops._global_norm import norm_over_limit
from npujax._transform import CompensatedState, LearningRate, transform

__all__ = ["CompensatedState", "adam", "adamw", "bert_adam"]


def adam(
    learning_rate: LearningRate,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    nesterov: bool = False,
    moment_dtype: DTypeLike | None = None,
    compensated: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`apply_adam` as a transform. Epsilon and Nesterov are TensorFlow's, not `optax.adam`'s.

    >>> params, optimizer = jnp.ones(1), adam(0.1)
    >>> updates, state = optimizer.update(jnp.array([5.0]), optimizer.init(params))
    >>> print(f"{optax.apply_updates(params, updates)[0]:.4f}")
    0.9000
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)

    def make_rule(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        size, _ = debias(lr, _share(beta1, t), _share(beta2, t))
        return Rule.of(size, beta1, beta2, epsilon)

    return transform(
        make_rule,
        learning_rate,
        moment_dtype,
        compensated,
        nesterov=_checks.flag("nesterov", nesterov),
    )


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
) -> optax.GradientTransformationExtraArgs:
    """`apply_adam_w` as a transform: `torch.optim.AdamW`, with its default decay.

    `mask` picks the leaves that decay: a tree of booleans (or a prefix of one), or a function from
    the parameters to such a tree.
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    decay = number("weight_decay", weight_decay)

    def make_rule(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        return Rule.of_adam_w(lr, beta1, beta2, epsilon, decay, _share(beta1, t), _share(beta2, t))

    return transform(make_rule, learning_rate, moment_dtype, compensated, mask=mask)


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
) -> optax.GradientTransformationExtraArgs:
    """`bert_apply_adam` as a transform, after clipping the whole tree's gradient norm.

    `max_grad_norm` is the threshold, and `None` turns clipping off. Inside `shard_map`, the squared
    norm is summed over `axis_name`. `correct_bias=True` is the operator's mode 1 with Adam's usual
    step size, and still clips. `mask` is as in `adamw`.
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    decay = number("weight_decay", weight_decay)
    corrected = _checks.flag("correct_bias", correct_bias)
    axes = _axes(axis_name)
    limit = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm)
    if limit is not None and not _checks.is_traced(limit) and not float(limit) > 0:
        raise ValueError(f"max_grad_norm must be positive, or None for no clipping, got {limit}")

    def make_rule(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        size = debias(lr, _share(beta1, t), _share(beta2, t))[0] if corrected else lr
        gain = None
        if limit is not None:
            gain = clip_gain(norm_over_limit(grads, limit, axes), enabled=limit > 0)
        return Rule.of(size, beta1, beta2, epsilon, decay=lr * decay, gain=gain)

    return transform(make_rule, learning_rate, moment_dtype, compensated, mask=mask)


def _beta(name: str, value: Number) -> Scalar:
    beta = number(name, value)
    if not _checks.is_traced(beta) and not 0 <= float(beta) < 1:
        hint = "; with 16-bit parameters, inject_hyperparams needs hyperparam_dtype=jnp.float32"
        rounded = isinstance(value, jax.Array) and value.dtype.itemsize == 2
        raise ValueError(f"{name} must be at least 0 and below 1, got {beta}{hint * rounded}")
    return beta


def _axes(axis_name: Any) -> tuple[Hashable, ...]:
    axes = tuple(axis_name) if isinstance(axis_name, list | tuple) else (axis_name,)
    # `psum` would take an integer for an axis of the array.
    if not all(isinstance(axis, Hashable) and not isinstance(axis, int) for axis in axes):
        raise TypeError(f"axis_name must name one mesh axis or several, got {axis_name!r}")
    return () if axis_name is None else axes


def _share(beta: Scalar, t: jax.Array) -> jax.Array:
    """`1 - beta ** t`, without the cancellation that costs early steps half their digits."""
    return -jnp.expm1(t.astype(float) * jnp.log1p(beta - 1))
