"""A pass: a formula, and the faster forms that may stand in for it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from npujax._core import native, primitive, switch
from npujax._core.forms import Form
from npujax._core.primitive import Call, Candidate


@dataclass(frozen=True, eq=False)
class Pass:
    """A forward or backward pass. Call it with its arrays by position and its options by keyword.

    Attributes:
        formula: The pass in plain JAX. It runs anywhere, and gives the derivatives of every form.
            It must not communicate between devices, since a kernel cannot.
        forms: In order of preference. The first that suits the platform and does not decline the
            call runs, and if there is none the formula does.
        tokenwise: Whether each result, and each argument but the `parameters`, has the tokens as
            its leading axes. Then `vmap` only adds tokens to a kernel's call. Otherwise it calls
            the kernel once for each element.
        parameters: The names of the arguments that all the tokens share.
        is_product: Whether `products_saveable` saves its results.
    """

    formula: Callable[..., Any]
    forms: Sequence[Form] = ()
    _: KW_ONLY
    tokenwise: bool = False
    parameters: tuple[str, ...] = ()
    is_product: bool = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        name, choice = self.formula.__name__, switch.current()
        operands = jax.tree.leaves(arguments)
        trace = jax.make_jaxpr(partial(self.formula, **options), return_shape=True)
        jaxpr, results = trace(*arguments)

        candidates = []
        for form in self.forms:
            reason = form.why_not_arrays([*operands, *jaxpr.out_avals], choice)
            if reason is None and form.declines:
                reason = form.declines(*arguments, **options)
            if reason is None:
                function = _flat_function(form, choice, jax.tree.structure(arguments), options)
                candidates.append(Candidate(form, function))
            else:
                primitive.log_declined(name, form, reason)

        with jax.named_scope(f"npujax.{name}"):
            if candidates:
                call = Call(
                    name=name,
                    choice=choice,
                    formula=jax.jit(jaxpr_as_fun(jaxpr)),
                    out_avals=tuple(jaxpr.out_avals),
                    candidates=tuple(candidates),
                    size=sum(operand.size for operand in operands),
                    is_parameter=self._parameter_flags(arguments) if self.tokenwise else None,
                    is_product=self.is_product,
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


def _flat_function(
    form: Form, choice: switch.Choice, argument_tree: Any, options: dict[str, Any]
) -> Callable[..., Any]:
    """The form as a `Candidate`'s function."""

    def call_form(kept: tuple[int, ...], *operands: jax.Array) -> list[jax.Array]:
        arguments = jax.tree.unflatten(argument_tree, operands)
        if form.is_cpu_kernel:
            assert choice.instruction_set
            run = native.run_in_xla(choice.instruction_set, [operands[i] for i in kept])
            arguments = (run, *arguments)
        return jax.tree.leaves(form.function(*arguments, **options))

    return jax.jit(call_form, static_argnums=0)
