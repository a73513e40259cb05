"""A call of an operator, or of its gradients, without its tensors."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from npujax._core import card
from npujax._ops.activation import ascend as activation
from npujax._ops.adam import ascend as adam
from npujax._ops.attention import schemas as attention
from npujax._ops.grouped import ascend as grouped
from npujax._ops.linear import ascend as linear
from npujax._ops.loss import ascend as loss
from npujax._ops.mhc import schemas as mhc
from npujax._ops.moe import ascend as moe
from npujax._ops.norm import ascend as norm
from npujax._ops.renorm import ascend as renorm
from npujax._ops.rotary import ascend as rotary
from npujax._ops.sinkhorn import ascend as sinkhorn
from npujax._ops.softmax import ascend as softmax
from npujax.torch import _private

_FAMILIES = (
    activation,
    adam,
    attention,
    grouped,
    linear,
    loss,
    mhc,
    moe,
    norm,
    rotary,
    sinkhorn,
    softmax,
)
OPERATORS = [operator for family in _FAMILIES for operator in family.OPERATORS]
# The overloads of an operator differ in their schemas alone.
_BY_NAME = {re.split(r"[.(]", op.schema)[0]: op for op in (*OPERATORS, renorm.OPERATOR)}
NAMES = sorted(_BY_NAME.keys() - {"embedding_renorm_"})


class Call(NamedTuple):
    """As text it is an argument that a compiled or traced graph can hold.

    Attributes:
        constants: The arguments that are not tensors, and an empty list for each list of tensors.
        tensor_names: For each of the operator's tensors, the argument that holds it.
        pullbacks: With one, the call gives the gradients of the operator's tensors, with two those
            of that call's tensors, and so on. Each holds the indices of the results that have a
            gradient and those of the tensors that want one. The gradients follow the tensors.
        uses_saved: Whether `operator.gradients` gives them. The `saved_results` then come between.
    """

    name: str
    constants: Mapping[str, Any]
    tensor_names: Sequence[str]
    pullbacks: Sequence[tuple[Sequence[int], Sequence[int]]] = ()
    uses_saved: bool = False

    @property
    def operator(self) -> card.Operator:
        return _BY_NAME[self.name]

    @property
    def saved_results(self) -> dict[int, str]:
        """The indices and names of the results that `operator.gradients` takes."""
        return _named_results(self.operator.schema) if self.operator.gradients else {}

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


def split(name: str, arguments: dict[str, Any]) -> tuple[Call, list[torch.Tensor]]:
    constants, names, tensors = {}, [], []
    for key, value in arguments.items():
        items = value if isinstance(value, list) else [value]
        held = [item for item in items if isinstance(item, torch.Tensor)]
        names += [key] * len(held)
        tensors += held
        if not held:
            is_dtype = isinstance(value, torch.dtype)
            constants[key] = str(value).removeprefix("torch.") if is_dtype else value
        elif isinstance(value, list):
            constants[key] = []
    return Call(name, constants, names), tensors


@cache
def _named_results(schema: str) -> dict[int, str]:
    results = _private.parse_schema(schema).returns
    return {index: result.name for index, result in enumerate(results) if result.name}
