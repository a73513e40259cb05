"""The Adam operators as optax transforms.

Each works on any pytree of float arrays. Its state is `optax.ScaleByAdamState`, whose moments are
at least float32 unless `moment_dtype` says otherwise, and its updates have the gradients' dtype.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from npujax import _checks
from npujax._checks import Number, Scalar, number, wide_dtype
from npujax._ops._adam_step import Rule, clip_gain, debias, step_as_update
from npujax._ops._global_norm import norm_over_limit

__all__ = ["adam", "adamw", "bert_adam"]

_LearningRate = Number | Callable[[Any], Any]
# From the learning rate, the number of this step (from 1) and the gradients' leaves.
_MakeRule = Callable[[Scalar, jax.Array, list[jax.Array]], Rule]


def adam(
    learning_rate: _LearningRate,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    nesterov: bool = False,
    moment_dtype: DTypeLike | None = None,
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

    return _transform(
        make_rule, learning_rate, moment_dtype, nesterov=_checks.flag("nesterov", nesterov)
    )


def adamw(
    learning_rate: _LearningRate,
    b1: Number = 0.9,
    b2: Number = 0.999,
    eps: Number = 1e-8,
    *,
    weight_decay: Number = 0.01,
    mask: Any = None,
    moment_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`apply_adam_w` as a transform: `torch.optim.AdamW`, with its default decay.

    `mask` picks the leaves that decay: a tree of booleans (or a prefix of one), or a function from
    the parameters to such a tree.
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    decay = number("weight_decay", weight_decay)

    def make_rule(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        return Rule.of_adam_w(lr, beta1, beta2, epsilon, decay, _share(beta1, t), _share(beta2, t))

    return _transform(make_rule, learning_rate, moment_dtype, mask=mask)


def bert_adam(
    learning_rate: _LearningRate,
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
) -> optax.GradientTransformationExtraArgs:
    """`bert_apply_adam` as a transform, after clipping the whole tree's gradient norm.

    `max_grad_norm` is the threshold, and `None` turns clipping off. Inside `shard_map`, the squared
    norm is summed over `axis_name`. `correct_bias=True` is the operator's mode 1 with Adam's usual
    step size, and still clips. `mask` is as in `adamw`.
    """
    beta1, beta2, epsilon = _beta("b1", b1), _beta("b2", b2), number("eps", eps)
    decay = number("weight_decay", weight_decay)
    corrected = _checks.flag("correct_bias", correct_bias)
    axes = tuple(axis_name) if isinstance(axis_name, list) else axis_name
    limit = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm)
    if limit is not None and not _checks.is_traced(limit) and not float(limit) > 0:
        raise ValueError(f"max_grad_norm must be positive, or None for no clipping, got {limit}")

    def make_rule(lr: Scalar, t: jax.Array, grads: list[jax.Array]) -> Rule:
        size = debias(lr, _share(beta1, t), _share(beta2, t))[0] if corrected else lr
        gain = None
        if limit is not None:
            gain = clip_gain(norm_over_limit(grads, limit, axes), enabled=limit > 0)
        return Rule.of(size, beta1, beta2, epsilon, decay=lr * decay, gain=gain)

    return _transform(make_rule, learning_rate, moment_dtype, mask=mask)


def _beta(name: str, value: Number) -> Scalar:
    beta = number(name, value)
    if not _checks.is_traced(beta) and not 0 <= float(beta) < 1:
        hint = "; with 16-bit parameters, inject_hyperparams needs hyperparam_dtype=jnp.float32"
        rounded = isinstance(value, jax.Array) and value.dtype.itemsize == 2
        raise ValueError(f"{name} must be at least 0 and below 1, got {beta}{hint * rounded}")
    return beta


def _share(beta: Scalar, t: jax.Array) -> jax.Array:
    """`1 - beta ** t`, without the cancellation that costs early steps half their digits."""
    return -jnp.expm1(t.astype(float) * jnp.log1p(beta - 1))


def _transform(
    make_rule: _MakeRule,
    learning_rate: _LearningRate,
    moment_dtype: DTypeLike | None,
    *,
    mask: Any = None,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    if not callable(learning_rate):
        number("learning_rate", learning_rate)
    if moment_dtype is not None:
        moment_dtype = _checks.float_dtype("moment_dtype", moment_dtype)

    def zeros(path: Any, param: Any) -> jax.Array:
        param = _leaf("params", path, param)
        dtype = wide_dtype(param) if moment_dtype is None else moment_dtype
        return jnp.zeros_like(param, dtype)

    def init(params: Any) -> optax.ScaleByAdamState:
        # Built twice, because moments that share a buffer cannot be donated.
        mu, nu = (jax.tree.map_with_path(zeros, params) for _ in range(2))
        return optax.ScaleByAdamState(count=jnp.zeros((), jnp.int32), mu=mu, nu=nu)

    def update(
        updates: Any, state: optax.ScaleByAdamState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, optax.ScaleByAdamState]:
        # A gradient of None leaves its part of the state as it is.
        entries, tree = jax.tree.flatten_with_path(updates, is_leaf=lambda leaf: leaf is None)
        paths = [path for path, _ in entries]
        grads = [None if g is None else _leaf("updates", path, g) for path, g in entries]
        mu, nu = _leaves("state", tree, state.mu), _leaves("state", tree, state.nu)

        count = optax.safe_increment(state.count)
        lr = learning_rate(state.count) if callable(learning_rate) else learning_rate
        present = [g for g in grads if g is not None]
        rule = make_rule(number("learning_rate", lr), count, present)
        packed, decaying = cache(rule.packed), [None] * len(grads)
        if rule.decay is not None and present:
            decaying = _decaying(tree, params, mask)

        for i, (path, grad, param) in enumerate(zip(paths, grads, decaying, strict=True)):
            if grad is None:
                continue
            where = jax.tree_util.keystr(path)
            arrays = {f"state.mu{where}": mu[i], f"state.nu{where}": nu[i]}
            if param is not None:
                param = arrays[f"params{where}"] = _leaf("params", path, param)
            _checks.alike(**arrays, **{f"updates{where}": grad})
            leaf = param, mu[i], nu[i], grad
            grads[i], mu[i], nu[i] = step_as_update(*leaf, packed(wide_dtype(*leaf)), nesterov)
        updates, mu, nu = (jax.tree.unflatten(tree, leaves) for leaves in (grads, mu, nu))
        return updates, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformationExtraArgs(init, update)


def _leaf(name: str, path: Any, leaf: Any) -> Any:
    """A checked leaf. As everywhere in optax, a Python float may stand for a 0-d array."""
    leaf = np.asarray(leaf) if isinstance(leaf, float) else leaf
    _checks.floats(**{name + jax.tree_util.keystr(path): leaf})
    return leaf


def _leaves(name: str, tree: Any, other: Any) -> list[Any]:
    try:
        return tree.flatten_up_to(other)
    except ValueError as error:
        raise ValueError(f"{name} must have the tree structure of updates: {error}") from None


def _decaying(tree: Any, params: Any, mask: Any) -> list[Any]:
    """For each leaf of `tree`, the parameter if it decays and otherwise None."""
    if params is None:
        raise ValueError("weight decay needs the parameters: call update(updates, state, params)")
    if mask is not None:
        # A model that is itself a tree of booleans may be callable, and is no function.
        is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
        chosen = mask(params) if is_function else mask

        def keep(flag: Any, part: Any) -> Any:
            return part if _checks.flag("mask", flag) else jax.tree.map(lambda _: None, part)

        try:
            params = jax.tree.map(keep, chosen, params)
        except ValueError as error:
            raise ValueError(f"mask must be a tree of booleans that fits params: {error}") from None
    return _leaves("params", tree, params)
