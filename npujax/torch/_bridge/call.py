"""A call of an operator, or of its gradients, without its tensors."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from npujax._ascend import stand_in_operators
from npujax._ascend.common.description import Operator, ask
from npujax._ascend.common.padding import Layout, Padding

OPERATORS = stand_in_operators()


class Call(NamedTuple):
    """As text it is an argument that a compiled or traced graph can hold.

    Attributes:
        constants: The arguments that are not tensors, and an empty list for each list of tensors.
        tensor_names: For each of the operator's tensors, the argument that holds it.
        pullbacks: With one, the call gives the gradients of the operator's tensors, with two those
            of that call's tensors, and so on. Each holds the indices of the results that have a
            gradient and those of the tensors that want one. The gradients follow the tensors.
        uses_saved: Whether `Autograd.gradients` gives them. The `saved_results` then come between.
        is_inner: Whether it is part of another operator, which the report counts in its place.
    """

    name: str
    constants: Mapping[str, Any]
    tensor_names: Sequence[str]
    pullbacks: Sequence[tuple[Sequence[int], Sequence[int]]] = ()
    uses_saved: bool = False
    is_inner: bool = False

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.name]

    @property
    def saved_results(self) -> dict[int, str]:
        """The indices and names of the results that `Autograd.gradients` takes."""
        results, saved = self.operator.schema.results, self.operator.autograd.saved_results
        return {results.index(name): name for name in saved}

    def padding(self, tensors: Iterable[Any]) -> Padding | None:
        rule = self.operator.execution.padding
        return ask(rule, self.arguments(tensors)) if rule else None

    def result_layouts(self, padding: Padding) -> list[Layout]:
        """One for each of the operator's results, in order."""
        layouts = []
        for name in self.operator.schema.results:
            layout = padding.results.get(name, ())
            layouts += layout if isinstance(layout, list) else [layout]
        return layouts

    def arguments(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """By name, from a list that begins with the operator's tensors."""
        arguments = dict(self.constants)
        for name, tensor in zip(self.tensor_names, tensors, strict=False):
            arguments[name] = [*arguments[name], tensor] if name in self.constants else tensor
        return arguments

    def text(self) -> str:
        return json.dumps(self)


@lru_cache(1024)
def parse(text: str) -> Call:
    return Call(*json.loads(text))


def _plain(value: Any) -> Any:
    """As JSON can hold it. A compiled graph is then tied to the value of each symbol."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, torch.SymInt):
        return int(value)
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def split(name: str, arguments: dict[str, Any]) -> tuple[Call, list[torch.Tensor]]:
    constants, names, tensors = {}, [], []
    for key, value in arguments.items():
        items = value if isinstance(value, list) else [value]
        held = [item for item in items if isinstance(item, torch.Tensor)]
        names += [key] * len(held)
        tensors += held
        if not held:
            constants[key] = _plain(value)
        elif isinstance(value, list):
            constants[key] = []
    return Call(name, constants, names), tensors
