"""PyTorch's schemas for an operator, from the signature of its function in `compat`."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from npujax._ascend.common.description import Operator
from npujax._ascend.common.out import Tensor, Written, written_names
from npujax._core.checks import Number

_REQUIRED_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    Written: "Tensor(a!)",
    Sequence[Written]: "Tensor(a!)[]",
    Number: "float",
    float: "float",
    int: "int",
    Sequence[int]: "int[]",
    bool: "bool",
    str: "str",
}
_TYPES = {
    **_REQUIRED_TYPES,
    **{annotation | None: f"{name}?" for annotation, name in _REQUIRED_TYPES.items()},
    None: "Tensor?",  # An argument that is not implemented is most often a tensor.
}
# Ascend's schemas have `SymInt[]` for these, and so a caller may pass a tensor.
_SYMBOLIC_LISTS = re.compile(r"actual_\w+|prefix|\w+_start_idx|\w*shape|size")


def schemas(operator: Operator) -> list[str]:
    """One for each overload."""
    if operator.schema.out_names:
        return _with_and_without_out(operator)
    # The results' names are for our own use. Ascend's schemas have none.
    results = [operator.schema.result_types.get(name, "Tensor") for name in operator.schema.results]
    written = {
        name: f"Tensor({letter}!)"
        for letter, name in zip("abc", written_names(operator.function), strict=False)
    }
    returned = ", ".join(
        [*written.values(), *results] if operator.schema.returns_written else results
    )
    overloads: dict[str, Mapping[str, str]] = {"": {}}
    overloads |= {f".{name}": types for name, types in operator.schema.overloads.items()}
    texts = []
    for overload, types in overloads.items():
        arguments = ", ".join(_arguments(operator, {**written, **operator.schema.types, **types}))
        texts.append(f"{operator.name}{overload}({arguments}) -> ({returned})")
    return texts


def out_overload(operator: Operator) -> str:
    """For an operator that `has_out_overload`, and whose last arguments are keyword-only."""
    arguments = [
        *_arguments(operator, operator.schema.types),
        "Tensor? workspace=None",
        "Tensor(a!)[] out",
    ]
    returned = ["Tensor(a!)"] * len(operator.schema.results)
    return f"{operator.name}.out({', '.join(arguments)}) -> ({', '.join(returned)})"


def workspace_schema(operator: Operator, name: str) -> str:
    """That of the function which takes the operator's arguments, and gives scratch memory."""
    arguments = _arguments(operator, operator.schema.types)
    arguments = [a.replace("(a!)", "") for a in arguments if a != "Tensor? workspace=None"]
    return f"{name}({', '.join(arguments).removesuffix(', *')}) -> Tensor"


def _with_and_without_out(operator: Operator) -> list[str]:
    """Three overloads: without `out`, with it, and with it or a keyword for each of its tensors."""
    *inputs, star, out = _arguments(operator, operator.schema.types)
    assert (star, out) == ("*", "Tensor(a!)[] out"), f"{operator.name} must end in `*, out`"
    keywords = [f"Tensor(a!)? {name}=None" for name in operator.schema.out_names]
    count = len(operator.schema.out_names)
    overloads = [
        ("", inputs, ["Tensor"] * count),
        (".out_list", [*inputs, "*", out], ["Tensor(a!)"] * count),
        (".out", [*inputs, "*", *keywords, "Tensor(a!)[]? out=None"], ["Tensor(a!)"] * count),
    ]
    return [
        f"{operator.name}{overload}({', '.join(arguments)}) -> ({', '.join(results)})"
        for overload, arguments, results in overloads
    ]


def _arguments(operator: Operator, types: Mapping[str, str]) -> list[str]:
    """Each as a schema spells it, with a "*" before the first that is keyword-only."""
    arguments = []
    for name, parameter in inspect.signature(operator.function, eval_str=True).parameters.items():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        kind = types.get(name) or _TYPES.get(parameter.annotation)
        if kind is None:
            raise TypeError(
                f"{operator.name}'s {name} has the annotation {parameter.annotation}, for which"
                " a schema has no type; give it one in the operator's `types`"
            )
        if _SYMBOLIC_LISTS.fullmatch(name):
            kind = kind.replace("int[]", "SymInt[]")
        default = [] if parameter.default == () else parameter.default
        arguments.append(f"{kind} {name}" + ("" if default is parameter.empty else f"={default!r}"))
    return arguments
