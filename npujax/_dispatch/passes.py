"""A pass: a formula, and the faster forms that may stand in for it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from npujax._cpu import native
from npujax._dispatch import decisions, primitive, switch
from npujax._dispatch.candidates import Candidate, tried_in_order
from npujax._dispatch.forms import Form
from npujax._dispatch.primitive import Call


@dataclass(frozen=True, eq=False)
class Pass:
    """A forward or backward pass. Call it with its arrays by position and its options by keyword.

    Attributes:
        formula: The pass in plain JAX. It runs anywhere, and gives the derivatives of every form.
            It must not communicate between devices, since a kernel cannot.
        forms: In order of preference. The first that suits the platform and does not decline the
            call runs, and if there is none the formula does.
        name: What `explain` calls it: its operator, and which of that operator's passes it is.
        tokenwise: Whether each result, and each argument but the `parameters`, has the tokens as
            its leading axes. Then `vmap` only adds tokens to a kernel's call. Otherwise it calls
            the kernel once for each element.
        parameters: The names of the arguments that all the tokens share.
        is_product: Whether `products_saveable` saves its results.
        has_unique_results: False if forms may spell one result in different ways, which then do
            not fit the formula's derivatives. Where the pass itself is differentiated, the formula
            then gives its results too.
    """

    formula: Callable[..., Any]
    forms: Sequence[Form] = ()
    _: KW_ONLY
    name: str
    tokenwise: bool = False
    parameters: tuple[str, ...] = ()
    is_product: bool = False
    has_unique_results: bool = True

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        choice, record = switch.current(), decisions.recording.value
        operands = jax.tree.leaves(arguments)
        trace = jax.make_jaxpr(partial(self.formula, **options), return_shape=True)
        jaxpr, results = trace(*arguments)
        offered = [
            _candidate(form, choice, arguments, options, jaxpr.out_avals) for form in self.forms
        ]
        candidates = tried_in_order(offered, operands)
        with jax.named_scope(f"npujax.{self.formula.__name__}"):
            if record or choice.is_required or any(candidate.function for candidate in candidates):
                call = Call(
                    name=self.name,
                    choice=choice,
                    record=record,
                    formula=jax.jit(jaxpr_as_fun(jaxpr)),
                    out_avals=tuple(jaxpr.out_avals),
                    candidates=candidates,
                    size=sum(operand.size for operand in operands),
                    is_parameter=self._parameter_flags(arguments) if self.tokenwise else None,
                    is_product=self.is_product,
                    has_unique_results=self.has_unique_results,
                )
                outputs = primitive.bind(call, operands)
            else:  # With nothing to choose, JAX may as well see the formula.
                outputs = jaxpr_as_fun(jaxpr)(*operands)
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    def _parameter_flags(self, arguments: tuple[Any, ...]) -> tuple[bool, ...]:
        """For each operand, whether it is part of a parameter."""
        flags = []
        names = inspect.signature(self.formula).parameters
        for name, argument in zip(names, arguments, strict=False):
            flags += [name in self.parameters] * len(jax.tree.leaves(argument))
        return tuple(flags)


def _candidate(
    form: Form,
    choice: switch.Choice,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    out_avals: Sequence[Any],
) -> Candidate:
    operands, argument_tree = jax.tree.flatten(arguments)
    reason = form.why_not_here(choice) or form.why_not_arrays([*operands, *out_avals])
    if reason is None and form.declines:
        reason = form.declines(*arguments, **options)
    if reason is not None:
        return Candidate(form, reason=reason)

    @partial(jax.jit, static_argnums=0)
    def call_form(kept: tuple[int, ...], *operands: jax.Array) -> list[jax.Array]:
        arguments = jax.tree.unflatten(argument_tree, operands)
        if form.is_cpu_kernel:
            assert choice.instruction_set
            run = native.run_in_xla(choice.instruction_set, [operands[i] for i in kept])
            arguments = (run, *arguments)
        return jax.tree.leaves(form.function(*arguments, **options))

    return Candidate(form, call_form)
