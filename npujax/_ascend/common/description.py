"""How one of Ascend's operators is described to the stand-in.

The functions in these records are *rules*. A rule names the operator's arguments that it reads, and
is given just those. A name that the operator lacks is an error as soon as the `Operator` is made.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache, wraps
from typing import Any, TypeVar

from npujax._ascend.common.padding import Padding

_Answer = TypeVar("_Answer")
Messages = Callable[..., Iterator[str]]


@dataclass(frozen=True)
class Schema:
    """What PyTorch must be told, beyond the arguments that it takes from the function's signature.

    Attributes:
        results: Their names. An operator that writes in place first returns what it wrote, which
            this leaves out.
        result_types: By name, the type of each result that is not a "Tensor".
        types: The type of each argument whose annotation does not give Ascend's.
        overloads: For each further overload's name, the `types` that differ in it.
        out_names: The names of the tensors in `out`, if it has that argument.
        has_out_overload: Whether `.out(..., workspace=None, out=[...])` copies its results there.
        returns_written: Whether it returns what it wrote, as its function does, or only its
            results, of which there may be none.
        namespace: The one of `torch.ops` that has it.
        is_pytorchs: Whether PyTorch itself defines it, and so has its schema and its autograd.
    """

    results: Sequence[str] = ()
    _: KW_ONLY
    result_types: Mapping[str, str] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    overloads: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    out_names: Sequence[str] = ()
    has_out_overload: bool = False
    returns_written: bool = True
    namespace: str = "npu"
    is_pytorchs: bool = False


@dataclass(frozen=True)
class CardRules:
    """Where a card differs from npujax. These rules get PyTorch's tensors, on the CPU.

    Attributes:
        limits: Raises for what a card cannot compute. Its docstring says what is accepted, and goes
            into the manual.
        warnings: The messages of what a card refuses, and the stand-in runs.
        backward_warnings: The same for a backward pass through the operator.
        needs_950: What this call uses that only an Ascend 950 has. Other chips warn of it.
        differences: The messages of what a card runs, with another result.
        on_cpu: The names of the tensors that a card takes on the CPU.
    """

    limits: Callable[..., None] | None = None
    _: KW_ONLY
    warnings: Messages | None = None
    backward_warnings: Messages | None = None
    needs_950: Messages | None = None
    differences: Messages | None = None
    on_cpu: Sequence[str] = ()


@dataclass(frozen=True)
class Execution:
    """What the stand-in does other than to call the function on the arrays as they are.

    Attributes:
        padding: How the call may be padded, or None if it may not. It reads shapes alone, and they
            have not been checked. A written argument that is padded is cut back in the same way.
        check: Given NumPy arrays, raises what the operator would. It runs before a call is padded,
            and is for an operator that padding could make room in.
        draws: Whether the device must supply `seed` and `offset`.
        from_formats: Given the format of each tensor that it names, more arguments for `computes`.
        new_targets: For an operator whose written arguments are optional. Given the `npu` tensors,
            it makes those that were left out.
        computes: Runs in place of the function, if `padding` or `from_formats` adds an argument
            that the latter lacks. If the operator both writes and has results, it gives just those.
        finds_rows: For an operator whose results depend on what it overwrites. Then `computes` runs
            first, and after the results gives the numbers of the rows to write, and their values.
    """

    padding: Callable[..., Padding | None] | None = None
    _: KW_ONLY
    check: Callable[..., None] | None = None
    draws: Callable[..., bool] | None = None
    from_formats: Callable[..., dict[str, Any]] | None = None
    new_targets: Callable[..., dict[str, Any]] | None = None
    computes: Callable[..., Any] | None = None
    finds_rows: bool = False


@dataclass(frozen=True, kw_only=True)
class Autograd:
    """By default every result carries a gradient, for which JAX differentiates the function.

    Attributes:
        differentiable: How many results, from the first, carry a gradient. None means all.
        gradients: From `grad`, which is the first result's gradient, and the saved results, a dict
            of the arguments' gradients. It is for an operator whose results spare it the forward
            pass.
        saved_results: The names of the results that `gradients` takes.
        unsaved: The names of the arguments that no gradient reads.
    """

    differentiable: int | None = None
    gradients: Callable[..., dict[str, Any]] | None = None
    saved_results: Sequence[str] = ()
    unsaved: Callable[..., list[str]] | None = None


NO_BACKWARD, FIRST_RESULT_ONLY = Autograd(differentiable=0), Autograd(differentiable=1)


@dataclass(frozen=True, eq=False)
class Operator:
    """A function of `compat` as an operator of the stand-in. A module lists it in `OPERATORS`."""

    function: Callable[..., Any]
    schema: Schema
    card: CardRules = field(default_factory=CardRules)
    execution: Execution = field(default_factory=Execution)
    autograd: Autograd = field(default_factory=Autograd)

    def __post_init__(self) -> None:
        schema, execution, autograd = self.schema, self.execution, self.autograd
        arguments = _named_parameters(self.function)
        rules = [*filter(callable, vars(self.card).values()), autograd.unsaved]
        rules += [execution.padding, execution.check, execution.draws, execution.from_formats]
        for rule in filter(None, [*rules, execution.new_targets]):
            self._require(_named_parameters(rule), arguments, f"arguments, for {rule.__name__}")
        if autograd.gradients:
            given = [*arguments, "grad", *autograd.saved_results]
            self._require(_named_parameters(autograd.gradients), given, "arguments, for gradients")
        overloaded = [name for types in schema.overloads.values() for name in types]
        self._require([*schema.types, *overloaded, *self.card.on_cpu], arguments, "arguments")
        self._require([*schema.result_types, *autograd.saved_results], schema.results, "results")

    @property
    def name(self) -> str:
        return self.function.__name__

    def _require(self, names: Sequence[str], known: Sequence[str], kind: str) -> None:
        for name in names:
            if name not in known:
                raise TypeError(f"{self.name} has no {name!r} among its {kind}")


def ask(rule: Callable[..., _Answer], arguments: Mapping[str, Any]) -> _Answer:
    """Calls a rule with the arguments that it names. One that has `**` gets them all."""
    if _takes_all(rule):
        return rule(**arguments)
    return rule(**{name: arguments[name] for name in _named_parameters(rule)})


def adapted(rule: Callable[..., _Answer], /, **sources: str | None) -> Callable[..., _Answer]:
    """A shared rule, for an operator that has other names for some of the rule's parameters.

    `sources` gives those names. Where one is None the operator has no such argument, and the rule
    gets None.
    """
    own_names = {name: name for name in _named_parameters(rule)} | sources

    @wraps(rule)
    def by_own_names(**given: Any) -> _Answer:
        return rule(**{name: own and given[own] for name, own in own_names.items()})

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(own, kind) for own in own_names.values() if own]
    by_own_names.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return by_own_names


@cache
def _named_parameters(f: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(f).parameters.values()
    return [p.name for p in parameters if p.kind != p.VAR_KEYWORD]


@cache
def _takes_all(rule: Callable[..., Any]) -> bool:
    return inspect.getfullargspec(rule).varkw is not None
