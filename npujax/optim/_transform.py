"""Applies a rule for one Adam step to a whole pytree, as an optax transform."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.checks import Number, compute_dtype
from npujax._ops.adam import api, formula
from npujax._ops.adam.rule import Decay, Rule
from npujax.optim._compensation import compensate, compensation_dtype
from npujax.optim._states import state_type

# A number, or an optax schedule: a function from the count of completed steps to one.
Schedule = Number | Callable[[Any], Any]
# From the count of completed steps, the number of this one (from 1) and the gradients' leaves.
_RuleAt = Callable[[jax.Array, jax.Array, list[jax.Array]], Rule]


class Optimizer(optax.GradientTransformationExtraArgs):
    """optax's pair `(init, update)`, with `step` beside it."""

    step: Callable[..., tuple[Any, Any]]


def transform(
    rule_at: _RuleAt,
    moment_dtype: DTypeLike | None,
    compensated: bool,
    *,
    mask: Any = None,
    amsgrad: bool = False,
) -> Optimizer:
    if moment_dtype is not None:
        moment_dtype = checks.float_dtype("moment_dtype", moment_dtype)
    compensated = checks.flag("compensated", compensated)
    amsgrad = checks.flag("amsgrad", amsgrad)
    adam = _TreeAdam(rule_at, moment_dtype, compensated, amsgrad, mask)
    optimizer = Optimizer(adam.init, adam.update)
    optimizer.step = adam.step
    return optimizer


@dataclass(frozen=True, eq=False)
class _TreeAdam:
    rule_at: _RuleAt
    moment_dtype: DTypeLike | None
    compensated: bool
    amsgrad: bool
    mask: Any

    def init(self, params: Any) -> Any:
        def zeros(dtype_for: Callable[[Any], DTypeLike]) -> Any:
            def like(path: Any, param: Any) -> jax.Array:
                if isinstance(param, jax.ShapeDtypeStruct):
                    checks.float_dtype(f"params{jax.tree_util.keystr(path)}", param.dtype)
                    return jnp.zeros(param.shape, dtype_for(param), device=param.sharding)
                param = _checked_leaf("params", path, param)
                return jnp.zeros_like(param, dtype_for(param))

            return jax.tree.map_with_path(like, params)

        def moment_dtype(param: Any) -> DTypeLike:
            return compute_dtype(param) if self.moment_dtype is None else self.moment_dtype

        # Each is built anew, because moments that share a buffer cannot be donated.
        fields = [zeros(moment_dtype) for _ in range(3 if self.amsgrad else 2)]
        if self.compensated:
            fields.append(zeros(compensation_dtype))
        return state_type(self.amsgrad, self.compensated)(jnp.zeros((), jnp.int32), *fields)

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        """`(updates, state)`, as optax's protocol has it."""
        return self._advance(updates, state, params, writes_params=False)

    def step(self, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        """`(params, state)`: `update` and `optax.apply_updates` in one pass, rounded once."""
        return self._advance(grads, state, params, writes_params=True)

    def _advance(self, grads: Any, state: Any, params: Any, writes_params: bool) -> tuple[Any, Any]:
        expected = state_type(self.amsgrad, self.compensated)
        if getattr(state, "_fields", None) != expected._fields:
            raise TypeError(
                f"state must be a {expected.__name__} with compensated={self.compensated} and"
                f" amsgrad={self.amsgrad}, got {type(state).__name__}"
            )
        tree = _Tree(grads, "grads" if writes_params else "updates")
        # Each of `mu`, `nu`, `nu_max` and `compensation` as a list of leaves.
        fields = {f: tree.leaves_of("state", getattr(state, f)) for f in expected._fields[1:]}
        count = optax.safe_increment(state.count)
        given_grads = [grad for grad in tree.grads if grad is not None]
        rule = self.rule_at(state.count, count, given_grads)
        pack = cache(rule.coefficients.pack)

        decays = rule.decay_mode != Decay.NONE
        reads_every_param = writes_params or self.compensated
        param_leaves = decaying = [None] * len(tree.grads)
        if given_grads and params is None and (reads_every_param or decays):
            raise self._params_are_missing(writes_params)
        if given_grads and decays:
            param_leaves = decaying = tree.leaves_of("params", _masked(params, self.mask))
        if params is not None and reads_every_param:
            param_leaves = tree.leaves_of("params", params)

        # A gradient of None leaves its parameter, and its part of the state, as they are.
        results = list(param_leaves if writes_params else tree.grads)
        for i, (path, grad) in enumerate(zip(tree.paths, tree.grads, strict=True)):
            if grad is None:
                continue
            where, param = jax.tree_util.keystr(path), param_leaves[i]
            arrays = {f"state.{field}{where}": leaves[i] for field, leaves in fields.items()}
            if reads_every_param or param is not None:
                param = arrays[f"params{where}"] = _checked_leaf("params", path, param)
            checks.alike(**arrays, **{f"{tree.name}{where}": grad})

            mu, nu = fields["mu"][i], fields["nu"][i]
            nu_max = fields["nu_max"][i] if self.amsgrad else None
            compensation = fields["compensation"][i] if self.compensated else None
            coefficients = pack(compute_dtype(param, mu, nu, grad, nu_max))
            decay_mode = Decay.NONE if decaying[i] is None else rule.decay_mode
            advance = api.step if writes_params else _update_leaf
            results[i], *new_fields = advance(
                param, mu, nu, grad, coefficients, nu_max, compensation, rule.nesterov, decay_mode
            )
            for leaves, leaf in zip(fields.values(), new_fields, strict=True):
                leaves[i] = leaf
        return tree.unflatten(results), expected(count, *map(tree.unflatten, fields.values()))

    def _params_are_missing(self, writes_params: bool) -> ValueError:
        if writes_params:
            return ValueError("step needs the parameters: call step(grads, state, params)")
        user = "compensated=True" if self.compensated else "weight decay"
        return ValueError(f"{user} needs the parameters: call update(updates, state, params)")


@partial(jax.jit, static_argnames=("nesterov", "decay_mode"))
def _update_leaf(
    param: jax.Array | None,
    mu: jax.Array,
    nu: jax.Array,
    grad: jax.Array,
    coefficients: jax.Array,
    nu_max: jax.Array | None,
    compensation: jax.Array | None,
    nesterov: bool,
    decay_mode: Decay,
) -> tuple[jax.Array, ...]:
    """Always the formula, which XLA fuses with `apply_updates`. A kernel would store the update."""
    update, *moments = formula.adam_update(
        param, mu, nu, grad, coefficients, nu_max, nesterov=nesterov, decay_mode=decay_mode
    )
    if compensation is None:
        return update.astype(grad.dtype), *moments
    assert param is not None
    update, compensation = compensate(param, update, compensation, grad.dtype)
    return update, *moments, compensation


class _Tree:
    """The checked gradients, whose structure every other tree must have. `name` is their own."""

    def __init__(self, grads: Any, name: str) -> None:
        entries, structure = jax.tree.flatten_with_path(grads, is_leaf=lambda g: g is None)
        self.structure: Any = structure
        self.name = name
        self.paths = [path for path, _ in entries]
        self.grads = [None if g is None else _checked_leaf(name, path, g) for path, g in entries]

    def leaves_of(self, name: str, other: Any) -> list[Any]:
        try:
            return self.structure.flatten_up_to(other)
        except ValueError as error:
            message = f"{name} must have the tree structure of {self.name}: {error}"
            raise ValueError(message) from None

    def unflatten(self, leaves: list[Any]) -> Any:
        return jax.tree.unflatten(self.structure, leaves)


def _checked_leaf(name: str, path: Any, leaf: Any) -> Any:
    """As everywhere in optax, a Python float may stand for a 0-d array."""
    leaf = np.asarray(leaf) if isinstance(leaf, float) else leaf
    checks.floats(**{name + jax.tree_util.keystr(path): leaf})
    return leaf


def _masked(params: Any, mask: Any) -> Any:
    """`params`, with None for each leaf that does not decay."""
    if mask is None:
        return params
    # A model that is itself a tree of booleans may be callable, and is no function.
    is_function = callable(mask) and all(map(callable, jax.tree.leaves(mask)))
    chosen = mask(params) if is_function else mask

    def keep(flag: Any, part: Any) -> Any:
        return part if checks.flag("mask", flag) else jax.tree.map(lambda _: None, part)

    try:
        return jax.tree.map(keep, chosen, params)
    except ValueError as error:
        raise ValueError(f"mask must be a tree of booleans that fits params: {error}") from None
