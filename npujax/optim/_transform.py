"""Applies a rule for one Adam step to a whole pytree, as an optax transform."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from npujax._core import checks
from npujax._core.checks import Array, Number, Scalar, compute_dtype
from npujax._ops.adam import api, formula
from npujax._ops.adam.rule import Decay, Rule, with_scaled_rate
from npujax.optim._compensation import compensate, compensation_dtype
from npujax.optim._leaves import Gradients, checked_leaf, is_part_of_a_tree
from npujax.optim._optimizer import Optimizer
from npujax.optim._states import state_type

# A number, or an optax schedule: a function from the count of completed steps to one.
Schedule = Number | Callable[[Any], Any]
# From the count of completed steps, the number of this one (from 1) and the gradients' leaves.
_RuleAt = Callable[[jax.Array, jax.Array, list[jax.Array]], Rule]


def transform(
    rule_at: _RuleAt,
    moment_dtype: DTypeLike | None,
    compensated: bool,
    *,
    lr_scale: Any,
    mask: Any = None,
    amsgrad: bool = False,
    clips_by_default: bool = False,
) -> Optimizer:
    if moment_dtype is not None:
        moment_dtype = checks.float_dtype("moment_dtype", moment_dtype)
    compensated = checks.flag("compensated", compensated)
    amsgrad = checks.flag("amsgrad", amsgrad)
    adam = _TreeAdam(rule_at, moment_dtype, compensated, amsgrad, mask, lr_scale, clips_by_default)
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
    lr_scale: Any
    clips_by_default: bool  # Whether it clips although the caller did not mention clipping.

    def init(self, params: Any) -> Any:
        def zeros(dtype_for: Callable[[Any], DTypeLike]) -> Any:
            def like(path: Any, param: Any) -> jax.Array:
                if isinstance(param, jax.ShapeDtypeStruct):
                    checks.float_dtype(f"params{jax.tree_util.keystr(path)}", param.dtype)
                    return jnp.zeros(param.shape, dtype_for(param), device=param.sharding)
                param = checked_leaf("params", path, param)
                return jnp.zeros_like(param, dtype_for(param))

            return jax.tree.map_with_path(like, params)

        def moment_dtype(param: Any) -> DTypeLike:
            return compute_dtype(param) if self.moment_dtype is None else self.moment_dtype

        self._refuse_clipping_a_part(params)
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
        self._refuse_clipping_a_part(grads)
        tree = Gradients(grads, "grads" if writes_params else "updates")
        # Each of `mu`, `nu`, `nu_max` and `compensation` as a list of leaves.
        fields = {f: tree.leaves_of("state", getattr(state, f)) for f in expected._fields[1:]}
        count = optax.safe_increment(state.count)
        given_grads = [grad for grad in tree.leaves if grad is not None]
        rule = self.rule_at(state.count, count, given_grads)
        pack = _packer(rule)

        has_params, has_decay = params is not None, rule.decay_mode != Decay.NONE
        if given_grads and not has_params and (writes_params or self.compensated or has_decay):
            raise self._params_are_missing(writes_params)
        param_leaves = tree.leaves_of("params", params) if has_params else [None] * len(tree.leaves)
        decays = tree.decay_flags(self.mask if has_decay and has_params else None, params)
        rate_scales = tree.rate_scales(self.lr_scale, params if has_params else grads)

        # A gradient of None leaves its parameter, and its part of the state, as they are.
        results = list(param_leaves if writes_params else tree.leaves)
        for i, (path, grad) in enumerate(zip(tree.paths, tree.leaves, strict=True)):
            if grad is None:
                continue
            where, param = jax.tree_util.keystr(path), param_leaves[i]
            arrays = {f"state.{field}{where}": leaves[i] for field, leaves in fields.items()}
            if has_params:
                param = arrays[f"params{where}"] = checked_leaf("params", path, param)
            checks.alike(**arrays, **{f"{tree.name}{where}": grad})

            mu, nu = fields["mu"][i], fields["nu"][i]
            nu_max = fields["nu_max"][i] if self.amsgrad else None
            compensation = fields["compensation"][i] if self.compensated else None
            coefficients = pack(rate_scales[i], compute_dtype(param, mu, nu, grad, nu_max))
            decay_mode = rule.decay_mode if decays[i] else Decay.NONE
            advance = api.step if writes_params else _update_leaf
            results[i], *new_fields = advance(
                param, mu, nu, grad, coefficients, nu_max, compensation, rule.nesterov, decay_mode
            )
            for leaves, leaf in zip(fields.values(), new_fields, strict=True):
                leaves[i] = leaf
        return tree.unflatten(results), expected(count, *map(tree.unflatten, fields.values()))

    def _refuse_clipping_a_part(self, tree: Any) -> None:
        if self.clips_by_default and is_part_of_a_tree(tree):
            raise ValueError(
                "bert_adam clips by the norm of all the gradients, but a wrapper such as"
                " optax.multi_transform or optax.masked shows it only some of them. Either use one"
                " bert_adam with lr_scale and no wrapper, or pass max_grad_norm yourself: 1.0 clips"
                " this part by its own norm, and None leaves it to an optax.clip_by_global_norm"
            )

    def _params_are_missing(self, writes_params: bool) -> ValueError:
        if writes_params:
            return ValueError("step needs the parameters: call step(grads, state, params)")
        user = "compensated=True" if self.compensated else "weight decay"
        return ValueError(f"{user} needs the parameters: call update(updates, state, params)")


def _packer(rule: Rule) -> Callable[[Scalar, np.dtype], Array]:
    """From a factor of the learning rate and a dtype, the coefficients. Leaves share them."""
    packed: dict[tuple[Any, np.dtype], Array] = {}

    def pack(rate_scale: Scalar, dtype: np.dtype) -> Array:
        key = (rate_scale if isinstance(rate_scale, float) else id(rate_scale)), dtype
        if key not in packed:
            packed[key] = with_scaled_rate(rule, rate_scale).coefficients.pack(dtype)
        return packed[key]

    return pack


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
    # The wider of two dtypes, or float32 for float16 beside bfloat16.
    dtype = grad.dtype if param is None or param.dtype == grad.dtype else compute_dtype(param, grad)
    if compensation is None:
        return update.astype(dtype), *moments
    assert param is not None
    update, compensation = compensate(param, update, compensation, dtype)
    return update, *moments, compensation
