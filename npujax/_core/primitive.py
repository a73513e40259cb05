"""The primitive that stands for a pass until the program is lowered, and then becomes one form."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from npujax._core import checks, derivatives, switch
from npujax._core.derivatives import Flat
from npujax._core.forms import ACCELERATORS, Form, Program

_logger = logging.getLogger("npujax")


class Candidate(NamedTuple):
    """A form that did not decline the call when it was traced."""

    form: Form
    function: Callable[..., Any]  # It takes the indices of the kept operands, then the operands.


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a pass, in terms of a flat list of operands and a flat list of results."""

    name: str
    choice: switch.Choice
    formula: Flat
    out_avals: tuple[Any, ...]
    candidates: tuple[Candidate, ...]
    size: Any  # The number of values that one call of a kernel gets.
    is_parameter: tuple[bool, ...] | None  # For each operand, if the pass is tokenwise.
    is_product: bool

    def __repr__(self) -> str:
        return self.name


def bind(call: Call, operands: Sequence[Any]) -> Any:
    return _pass_p.bind(*operands, call=call)


def log_declined(name: str, form: Form, reason: str) -> None:
    _logger.debug("%s does not use %s, because %s", name, form.name, reason)


def products_saveable(primitive: Any, *arguments: Any, **params: Any) -> bool:
    """A policy for `jax.checkpoint` that saves matrix products, and recomputes everything else.

    It is `jax.checkpoint_policies.dots_saveable`, which cannot see a product inside a kernel, with
    the results of `linear`, `grouped_matmul`, `attention` and `packed_attention` added.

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


def _lower(ctx: Any, *operands: ir.Value, call: Call) -> Any:
    module = ctx.module_context
    is_portable = module.lowering_parameters.for_export or len(module.platforms) > 1
    on_one_device = getattr(module.axis_context, "num_devices", None) == 1
    in_shard_map = any(aval.sharding.mesh.are_all_axes_manual for aval in ctx.avals_in)
    is_partitioned = not (on_one_device or in_shard_map)
    kept = tuple(i for i, operand in enumerate(operands) if _is_kept_by_caller(operand))

    def chosen_for(platform: str) -> Flat:
        platform = ACCELERATORS if call.choice.as_accelerator else platform
        return _choose(call, Program(platform, is_portable, is_partitioned), kept)

    if len(module.platforms) == 1:
        function = chosen_for(module.platforms[0])
    else:
        by_platform = {platform: chosen_for(platform) for platform in module.platforms}
        function = partial(jax.lax.platform_dependent, **by_platform)
    return mlir.lower_fun(function)(ctx, *operands)


def _choose(call: Call, program: Program, kept: tuple[int, ...]) -> Flat:
    for form, function in call.candidates:
        if not form.runs_on(program.platform):
            continue
        reason = form.why_not_program(program, call.size, call.choice)
        if reason is None:
            return partial(function, kept)
        log_declined(call.name, form, reason)
    return call.formula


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


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    _, out_tangents = derivatives.jvp(call.formula, primals, tangents)
    return bind(call, primals), out_tangents


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> Any:
    return derivatives.transpose(call.formula, cotangents, operands)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, call: Call) -> Any:
    """The new axis goes in front before the pass is bound again.

    An outer `vmap` then applies this rule to the result, and must find tokens on the leading axes.
    """
    pairs = list(zip(operands, axes, strict=True))
    count = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    operands = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    in_axes = tuple(None if axis is None else 0 for axis in axes)
    adds_tokens = call.is_parameter is not None and all(
        axis is None
        for axis, is_parameter in zip(axes, call.is_parameter, strict=True)
        if is_parameter
    )

    candidates = []
    for form, function in call.candidates:
        if form.is_opaque and not (checks.is_static(count) and count > 0):
            log_declined(call.name, form, "the size of a vmap is symbolic or 0")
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
        candidates=tuple(candidates),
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


def _run_eagerly(*operands: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_pass_p.bind, call=call))(*operands)


_pass_p = Primitive("npujax_pass")
_pass_p.multiple_results = True
_pass_p.def_impl(_run_eagerly)
_pass_p.def_abstract_eval(lambda *operands, call: call.out_avals)
ad.primitive_jvps[_pass_p] = _jvp
ad.primitive_transposes[_pass_p] = _transpose
batching.primitive_batchers[_pass_p] = _batch
# A cached lowering is made in a function of its own, where the program's arguments do not show.
# Uncached, JAX 0.10 cannot choose among rules for several platforms, so one rule serves them all.
mlir.register_lowering(_pass_p, _lower, cacheable=False)
