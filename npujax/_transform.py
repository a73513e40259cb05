"""Applies a rule for one Adam step to a whole pytree, as an optax transform."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from npujax import _checks
from npujax._checks import Number, Scalar, number, wide_dtype
from npujax._ops._adam_step import Rule, step_as_update
from npujax._ops._compensation import compensate, compensation_dtype

LearningRate = Number | Callable[[Any], Any]
# From the learning rate, the number of this step (from 1) and the gradients' leaves.
_MakeRule = Callable[[Scalar, jax.Array, list[jax.Array]], Rule]


class CompensatedState(NamedTuple):
    """`optax.ScaleByAdamState`, and what rounding has so far kept from each parameter."""

    count: jax.Array  # type: ignore[assignment]
    mu: Any
    nu: Any
    compensation: Any


CompensatedState.__module__ = "npujax.optim"  # So that a pickle names the public module.


def transform(
    make_rule: _MakeRule,
    learning_rate: LearningRate,
    moment_dtype: DTypeLike | None,
    compensated: bool,
    *,
    mask: Any = None,
    nesterov: bool = False,
) -> optax.GradientTransformationExtraArgs:
    if not callable(learning_rate):
        number("learning_rate", learning_rate)
    compensated = _checks.flag("compensated", compensated)
    if moment_dtype is not None:
        moment_dtype = _checks.float_dtype("moment_dtype", moment_dtype)

    def zeros(params: Any, dtype_for: Callable[[Any], DTypeLike]) -> Any:
        def like(path: Any, param: Any) -> jax.Array:
            param = _leaf("params", path, param)
            return jnp.zeros_like(param, dtype_for(param))

        return jax.tree.map_with_path(like, params)

    def init(params: Any) -> Any:
        # Built twice, because moments that share a buffer cannot be donated.
        dtype_for = wide_dtype if moment_dtype is None else lambda _: moment_dtype
        state = jnp.zeros((), jnp.int32), zeros(params, dtype_for), zeros(params, dtype_for)
        if compensated:
            return CompensatedState(*state, zeros(params, compensation_dtype))
        return optax.ScaleByAdamState(*state)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        kind = CompensatedState if compensated else optax.ScaleByAdamState
        if getattr(state, "_fields", None) != kind._fields:
            raise TypeError(
                f"state must be a {kind.__name__} with compensated={compensated},"
                f" got {type(state).__name__}"
            )
        # A gradient of None leaves its part of the state as it is.
        entries, tree = jax.tree.flatten_with_path(updates, is_leaf=lambda leaf: leaf is None)
        paths = [path for path, _ in entries]
        grads = [None if g is None else _leaf("updates", path, g) for path, g in entries]
        parts = {name: _leaves("state", tree, getattr(state, name)) for name in kind._fields[1:]}
        mu, nu = parts["mu"], parts["nu"]

        count = optax.safe_increment(state.count)
        lr = learning_rate(state.count) if callable(learning_rate) else learning_rate
        present = [g for g in grads if g is not None]
        rule = make_rule(number("learning_rate", lr), count, present)
        packed = cache(rule.packed)
        values = decaying = [None] * len(grads)
        if present and (compensated or rule.decay is not None):
            if params is None:
                user = "compensated=True" if compensated else "weight decay"
                raise ValueError(
                    f"{user} needs the parameters: call update(updates, state, params)"
                )
            decaying = _decaying(tree, params, mask)
            values = _leaves("params", tree, params) if compensated else decaying

        for i, (path, grad, param) in enumerate(zip(paths, grads, values, strict=True)):
            if grad is None:
                continue
            where = jax.tree_util.keystr(path)
            arrays = {f"state.{name}{where}": leaves[i] for name, leaves in parts.items()}
            if compensated or param is not None:
                param = arrays[f"params{where}"] = _leaf("params", path, param)
            _checks.alike(**arrays, **{f"updates{where}": grad})
            wide = wide_dtype(param, mu[i], nu[i], grad)
            var = None if decaying[i] is None else param
            given = grad.astype(wide) if compensated else grad
            grads[i], mu[i], nu[i] = step_as_update(
                var, mu[i], nu[i], given, packed(wide), nesterov
            )
            if compensated:
                owed = parts["compensation"]
                grads[i], owed[i] = compensate(param, grads[i], owed[i], _checks.dtype_of(grad))
        updates, *trees = (jax.tree.unflatten(tree, part) for part in (grads, *parts.values()))
        return updates, kind(count, *trees)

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
