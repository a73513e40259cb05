"""The primitive that stands for a pass until the program is lowered, and then becomes one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir

from npujax._core import checks
from npujax._dispatch import derivatives, switch
from npujax._dispatch.candidates import Candidate, tried_in_order
from npujax._dispatch.decisions import Decision, Record
from npujax._dispatch.derivatives import Flat
from npujax._dispatch.forms import Program
from npujax._dispatch.registration import new_primitive


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a pass, in terms of a flat list of operands and a flat list of results."""

    name: str
    choice: switch.Choice
    record: Record | None  # For `explain`.
    formula: Flat
    out_avals: tuple[Any, ...]
    candidates: tuple[Candidate, ...]
    size: Any  # The number of values that one call of a kernel gets.
    is_parameter: tuple[bool, ...] | None  # For each operand, if the pass is tokenwise.
    is_product: bool
    has_unique_results: bool

    def __repr__(self) -> str:
        return self.name


def bind(call: Call, operands: Sequence[Any]) -> Any:
    # JAX gives a lowering its devices only if it finds a jaxpr that needs them, as cuDNN's does.
    kernels = tuple(candidate.traced for candidate in call.candidates if candidate.traced)
    return _pass_p.bind(*operands, call=call, kernels=kernels)


def products_saveable(primitive: Any, *arguments: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that saves matrix products, and recomputes everything else.

    It is `jax.checkpoint_policies.dots_saveable`, which cannot see a product inside a kernel, with
    the results of `linear`, `grouped_matmul`, `quantized_matmul` and attention added.

    Args:
        primitive: An operation in the function that is checkpointed. JAX supplies all three.
        *arguments: The types of its arguments.
        **params: Its static parameters.

    Returns:
        Whether the backward pass may keep that operation's results.

    Examples:
        >>> import jax, jax.numpy as jnp, npujax
        >>> def layer(weight, x):
        ...     return jnp.sum(npujax.linear(x, weight) ** 2)
        >>> saving = jax.checkpoint(layer, policy=products_saveable)
        >>> print(jax.grad(saving)(jnp.ones((1, 2)), jnp.array([1.0, 2.0])))
        [[ 6. 12.]]
    """
    if primitive is _pass_p:
        return params["call"].is_product
    return jax.checkpoint_policies.dots_saveable(primitive, *arguments, **params)


def _lower(ctx: Any, *operands: ir.Value, call: Call, kernels: Any) -> Any:
    module = ctx.module_context
    is_portable = module.lowering_parameters.for_export or len(module.platforms) > 1
    on_one_device = getattr(module.axis_context, "num_devices", None) == 1
    in_shard_map = any(aval.sharding.mesh.are_all_axes_manual for aval in ctx.avals_in)
    is_partitioned = not (on_one_device or in_shard_map)
    kept = tuple(i for i, operand in enumerate(operands) if _is_kept_by_caller(operand))

    def chosen_for(platform: str) -> Candidate | None:
        program = Program(call.choice.as_platform or platform, is_portable, is_partitioned)
        candidate, decision = _choose(call, program)
        if call.record:
            call.record.add(decision)
        elif call.choice.is_required and _lacks_its_kernel(call, program, candidate):
            raise RuntimeError(f"kernels are required, and none takes this call. {decision}")
        return candidate

    def function_of(candidate: Candidate | None) -> Flat:
        if candidate is None or candidate.function is None:
            return call.formula
        return partial(candidate.function, kept)

    if len(module.platforms) > 1:
        by_platform = {name: function_of(chosen_for(name)) for name in module.platforms}
        return mlir.lower_fun(partial(jax.lax.platform_dependent, **by_platform))(ctx, *operands)
    candidate = chosen_for(module.platforms[0])
    if candidate and (traced := candidate.traced):
        as_traced = ctx.replace(avals_in=traced.in_avals, avals_out=traced.out_avals)
        return mlir.lower_fun(jaxpr_as_fun(traced))(as_traced, *operands)
    return mlir.lower_fun(function_of(candidate))(ctx, *operands)


def _choose(call: Call, program: Program) -> tuple[Candidate | None, Decision]:
    """The first candidate that serves this program, or None for the formula."""
    reasons: list[str] = []
    for candidate in call.candidates:
        form = candidate.form
        if not form.runs_on(program.platform):
            continue
        reason = candidate.reason or form.why_not_program(program, call.size, call.choice)
        if reason is None:
            return candidate, Decision(call.name, form.name, tuple(reasons))
        reasons.append(f"{form.name} {reason}")
    return None, Decision(call.name, "formula", tuple(reasons))


def _lacks_its_kernel(call: Call, program: Program, chosen: Candidate | None) -> bool:
    forms = [each.form for each in call.candidates if each.form.runs_on(program.platform)]
    has_one = any(form.is_opaque and form.is_asked_for(call.choice) for form in forms)
    has_work = call.size != 0 and not any(aval.size == 0 for aval in call.out_avals)
    return has_one and has_work and not (chosen and chosen.form.is_opaque)


def _is_kept_by_caller(operand: ir.Value) -> bool:
    """Whether it is an argument of the whole program, and one that was not donated."""
    if not isinstance(operand.owner, ir.Block):
        return False
    attributes: Any = operand.owner.owner.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return False
    if "arg_attrs" not in attributes:
        return True
    marks = attributes["arg_attrs"][ir.BlockArgument(operand).arg_number]
    return "tf.aliasing_output" not in marks and "jax.buffer_donor" not in marks


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, kernels: Any) -> Any:
    results, out_tangents = derivatives.jvp(call.formula, primals, tangents)
    return bind(call, primals) if call.has_unique_results else results, out_tangents


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call, kernels: Any) -> Any:
    return derivatives.transpose(call.formula, cotangents, operands)


def with_batch_in_front(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[list[Any], Any]:
    """A batching rule's operands, each mapped axis moved to the front, and the batch's size."""
    pairs = list(zip(operands, axes, strict=True))
    count = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    moved = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    return moved, count


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: Call, kernels: Any) -> Any:
    """The new axis goes in front before the pass is bound again.

    An outer `vmap` then applies this rule to the result, and must find tokens on the leading axes.
    """
    operands, count = with_batch_in_front(operands, axes)
    in_axes = tuple(None if axis is None else 0 for axis in axes)
    adds_tokens = call.is_parameter is not None and all(
        axis is None
        for axis, is_parameter in zip(axes, call.is_parameter, strict=True)
        if is_parameter
    )

    candidates = []
    for form, function, reason, _ in call.candidates:
        if function is None:
            candidates.append(Candidate(form, reason=reason))
        elif form.is_opaque and not (checks.is_static(count) and count > 0):
            candidates.append(Candidate(form, reason="does not take a symbolic or empty batch"))
        elif form.is_opaque and adds_tokens:
            with_more_tokens = _with_more_tokens(function, call, operands, in_axes, count)
            candidates.append(Candidate(form, with_more_tokens))
        else:
            candidates.append(Candidate(form, _for_each(function, in_axes)))

    jaxpr = jax.make_jaxpr(jax.vmap(call.formula, in_axes))(*operands)
    batched = replace(
        call,
        formula=jaxpr_as_fun(jaxpr),
        out_avals=tuple(jaxpr.out_avals),
        candidates=tried_in_order(candidates, operands),
        size=call.size * count if adds_tokens else call.size,
        is_parameter=call.is_parameter if adds_tokens else None,
    )
    outputs = bind(batched, operands)
    return outputs, [0] * len(outputs)


def _for_each(function: Callable[..., Any], in_axes: tuple[int | None, ...]) -> Callable[..., Any]:
    def for_each(kept: tuple[int, ...], *operands: jax.Array) -> Any:
        return jax.vmap(partial(function, ()), in_axes)(*operands)

    return for_each


def _with_more_tokens(
    function: Callable[..., Any],
    call: Call,
    operands: Sequence[Any],
    in_axes: tuple[int | None, ...],
    count: int,
) -> Callable[..., Any]:
    """A tokenwise `function`, with the new axis given to the tokens that `vmap` left out."""
    assert call.is_parameter is not None
    ranks_without_axis = [
        operand.ndim if axis is None and not is_parameter else None
        for operand, axis, is_parameter in zip(operands, in_axes, call.is_parameter, strict=True)
    ]

    def with_new_axis(operand: jax.Array, rank_without_axis: int | None) -> jax.Array:
        if rank_without_axis is None:
            return operand
        # An outer `vmap` gives the operand further leading axes, and the new one goes after those.
        place = operand.ndim - rank_without_axis
        shape = (*operand.shape[:place], count, *operand.shape[place:])
        return jnp.broadcast_to(jnp.expand_dims(operand, place), shape)

    def with_more_tokens(kept: tuple[int, ...], *operands: jax.Array) -> Any:
        return function(kept, *map(with_new_axis, operands, ranks_without_axis))

    return with_more_tokens


def _run_eagerly(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_pass_p.bind, **params))(*operands)


_pass_p = new_primitive(
    "npujax_pass",
    run=_run_eagerly,
    out_avals=lambda *operands, call, kernels: call.out_avals,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    lower=_lower,
)
