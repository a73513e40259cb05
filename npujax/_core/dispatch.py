"""One primitive, which becomes a pass's kernel, its formula or its form for accelerators.

The choice is made when the program is lowered. Unlike a tracer, the lowering shows the platform,
the number of devices and whether the program is being exported.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from npujax._core import checks, native, switch


@dataclass(frozen=True, eq=False)
class Pass:
    """A forward or backward pass. Call it with its arrays by position and its options by keyword.

    Attributes:
        formula: The pass in plain JAX. It runs anywhere, and gives the derivatives of every form.
            It must not communicate between devices, since a kernel cannot.
        kernel: The same on a CPU. It takes a `native.Run` before the formula's arguments.
        accelerator: The same on any other platform, where that needs another form.
        shared: Set if each result and every argument but these have the tokens as leading axes.
            Then `vmap` only adds tokens. Otherwise it calls the kernel once for each element.
        least_size: With fewer values in its arguments, the formula is the faster.
    """

    formula: Callable[..., Any]
    kernel: Callable[..., Any] | None = None
    accelerator: Callable[..., Any] | None = None
    shared: tuple[str, ...] | None = None
    least_size: int = 0

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        operands, argument_tree = jax.tree.flatten(arguments)

        def flattened(f: Callable[..., Any], *operands: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(f(*jax.tree.unflatten(argument_tree, operands), **options))

        trace = jax.make_jaxpr(partial(self.formula, **options), return_shape=True)
        jaxpr, results = trace(*arguments)
        choice = switch.current()
        forms = _Forms(self.formula.__name__, choice, formula=jax.jit(jaxpr_as_fun(jaxpr)))
        if self.accelerator:
            forms = replace(forms, accelerator=partial(flattened, self.accelerator))
        if (
            self.kernel
            and choice.instruction_set
            and self._suits_kernel(operands + jaxpr.out_avals)
        ):
            kernel, instruction_set = self.kernel, choice.instruction_set

            def call_kernel(kept: tuple[int, ...], *operands: jax.Array) -> list[jax.Array]:
                run = native.run_in_xla(instruction_set, [operands[i] for i in kept])
                return flattened(partial(kernel, run), *operands)

            forms = replace(
                forms,
                kernel=jax.jit(call_kernel, static_argnums=0),
                is_shared=self._is_shared(arguments),
                size=sum(operand.size for operand in operands),
                least_size=0 if choice.every_size else self.least_size,
            )
        with jax.named_scope(f"npujax.{forms.name}"):
            outputs = _pass_p.bind(*operands, forms=forms, out_avals=tuple(jaxpr.out_avals))
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    @staticmethod
    def _suits_kernel(arrays: list[Any]) -> bool:
        return all(
            a.dtype in native.DTYPES and checks.is_static(*a.shape) and a.size > 0 for a in arrays
        )

    def _is_shared(self, arguments: tuple[Any, ...]) -> tuple[bool, ...] | None:
        if self.shared is None:
            return None
        by_name = zip(inspect.signature(self.formula).parameters, arguments, strict=False)
        return tuple(name in self.shared for name, a in by_name for _ in jax.tree.leaves(a))


@dataclass(frozen=True, eq=False)
class _Forms:
    """One call of a pass, as functions from a flat list of operands to a flat list of results."""

    name: str
    choice: switch.Choice
    formula: Callable[..., Any]
    accelerator: Callable[..., Any] | None = None
    kernel: Callable[..., Any] | None = None  # It first takes the indices of the kept operands.
    is_shared: tuple[bool, ...] | None = None  # For each operand.
    size: int = 0  # The values that one call of the kernel gets.
    least_size: int = 0

    def __repr__(self) -> str:
        return self.name


def _lower(ctx: Any, *operands: ir.Value, forms: _Forms, out_avals: Any) -> Any:
    platforms, accelerator = ctx.module_context.platforms, forms.accelerator or forms.formula
    if "cpu" not in platforms or forms.choice.as_accelerator:
        form = accelerator
    elif len(platforms) > 1:
        form = partial(jax.lax.platform_dependent, cpu=forms.formula, default=accelerator)
    elif forms.kernel and forms.size >= forms.least_size and _can_call_kernels(ctx):
        kept = tuple(i for i, operand in enumerate(operands) if _is_kept_by_caller(operand))
        form = partial(forms.kernel, kept)
    else:
        form = forms.formula
    return mlir.lower_fun(form)(ctx, *operands)


def _can_call_kernels(ctx: Any) -> bool:
    """XLA would gather sharded operands for one, and an exported program must run without us."""
    module = ctx.module_context
    one_device = getattr(module.axis_context, "num_devices", None) == 1
    in_shard_map = any(aval.sharding.mesh.are_all_axes_manual for aval in ctx.avals_in)
    return (one_device or in_shard_map) and not module.lowering_parameters.for_export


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


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, forms: _Forms, out_avals: Any) -> Any:
    # Zero tangents are left out: times an infinite derivative, they would give NaN.
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    formula = _of_some(forms.formula, primals, moving)
    _, out_tangents = jax.jvp(formula, [primals[i] for i in moving], [tangents[i] for i in moving])
    return _pass_p.bind(*primals, forms=forms, out_avals=out_avals), out_tangents


def _transpose(cotangents: Sequence[Any], *operands: Any, forms: _Forms, out_avals: Any) -> Any:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    formula = _of_some(forms.formula, operands, linear)
    zeros = [ad.zeros_like_aval(operands[i].aval) for i in linear]
    gradients = jax.vjp(formula, *zeros)[1]([ad.instantiate_zeros(c) for c in cotangents])
    by_index = dict(zip(linear, gradients, strict=True))
    return [by_index.get(i) for i in range(len(operands))]


def _of_some(f: Callable[..., Any], operands: Sequence[Any], free: list[int]) -> Callable[..., Any]:
    """`f` as a function of the operands at the `free` indices."""

    def partially_applied(*values: jax.Array) -> Any:
        given = dict(zip(free, values, strict=True))
        return f(*(given.get(i, operand) for i, operand in enumerate(operands)))

    return partially_applied


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, forms: _Forms, out_avals: Any) -> Any:
    """The new axis goes in front before the pass is bound again.

    An outer `vmap` then applies this rule to the result, and must find tokens on the leading axes.
    """
    pairs = list(zip(operands, axes, strict=True))
    count = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    is_mapped = [axis is not None for axis in axes]
    operands = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    in_axes = tuple(0 if mapped else None for mapped in is_mapped)
    jaxpr = jax.make_jaxpr(jax.vmap(forms.formula, in_axes))(*operands)
    batched = replace(
        forms,
        formula=jaxpr_as_fun(jaxpr),
        accelerator=forms.accelerator and jax.vmap(forms.accelerator, in_axes),
        kernel=None,
    )
    if forms.kernel and checks.is_static(count) and count > 0:
        batched = _with_batched_kernel(batched, forms.kernel, operands, in_axes, count)
    outputs = _pass_p.bind(*operands, forms=batched, out_avals=tuple(jaxpr.out_avals))
    return outputs, [0] * len(outputs)


def _with_batched_kernel(
    forms: _Forms,
    kernel: Callable[..., Any],
    operands: Sequence[Any],
    axes: tuple[int | None, ...],
    count: int,
) -> _Forms:
    is_shared = forms.is_shared

    def for_each(kept: tuple[int, ...], *operands: jax.Array) -> Any:
        return jax.vmap(partial(kernel, ()), axes)(*operands)

    if is_shared is None or any(s and a is not None for s, a in zip(is_shared, axes, strict=True)):
        return replace(forms, kernel=for_each, is_shared=None)

    # An outer `vmap` gives this further leading axes, and the new one goes after those.
    ranks = [a.ndim if axis is None else None for a, axis in zip(operands, axes, strict=True)]

    def with_more_tokens(kept: tuple[int, ...], *operands: jax.Array) -> Any:
        return kernel(kept, *map(with_new_axis, operands, ranks, is_shared))

    def with_new_axis(operand: jax.Array, unmapped_rank: int | None, shared: bool) -> jax.Array:
        if unmapped_rank is None or shared:
            return operand
        place = operand.ndim - unmapped_rank
        shape = (*operand.shape[:place], count, *operand.shape[place:])
        return jnp.broadcast_to(jnp.expand_dims(operand, place), shape)

    return replace(forms, kernel=with_more_tokens, size=forms.size * count)


def _run_eagerly(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(partial(_pass_p.bind, **params))(*operands)


_pass_p = Primitive("npujax_pass")
_pass_p.multiple_results = True
_pass_p.def_impl(_run_eagerly)
_pass_p.def_abstract_eval(lambda *operands, forms, out_avals: out_avals)
ad.primitive_jvps[_pass_p] = _jvp
ad.primitive_transposes[_pass_p] = _transpose
batching.primitive_batchers[_pass_p] = _batch
# A cached lowering is made in a function of its own, where the program's arguments do not show.
# Uncached, JAX 0.10 cannot choose among rules for several platforms, so one rule serves them all.
mlir.register_lowering(_pass_p, _lower, cacheable=False)
