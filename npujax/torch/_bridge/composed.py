"""Ascend's operators that the stand-in alone has, each composed of other operators of PyTorch's.

Their results pass through `npujax::finish`. It makes each a new tensor, counts the call even in a
compiled graph, and stops a backward pass that a card does not have.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax.torch import _private, _warnings
from npujax.torch._bridge import dispatch
from npujax.torch._device import deferred, devices, queues
from npujax.torch._report import events

_LIBRARY = _private.dynamo.Library("npujax", "FRAGMENT")


class Composed(NamedTuple):
    """One such operator.

    Attributes:
        schema: Ascend's. Without results it returns one tensor.
        formula: Takes the arguments that are in scope, by keyword where the schema says so. If the
            schema writes its first argument, this gives that argument's new value.
        has_backward: Whether a card has a backward pass for it.
        has_out: Whether it has an overload that adds `*, Tensor(a!) out`.
        out_of_scope: The arguments that must keep their defaults.
        is_capturable: Whether a card takes it in a graph. It does not take its older operators,
            which it compiles when they are called.
    """

    schema: str
    formula: Callable[..., Any]
    has_backward: bool = False
    has_out: bool = False
    out_of_scope: tuple[str, ...] = ()
    is_capturable: bool = False

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0].partition(".")[0]

    def schemas(self) -> list[str]:
        """One for each overload."""
        texts = [self.schema if "->" in self.schema else f"{self.schema} -> Tensor"]
        if self.has_out:
            arguments = self.schema.partition("(")[2].removesuffix(")")
            texts.append(f"{self.name}.out({arguments}, *, Tensor(a!) out) -> Tensor(a!)")
        return texts


def register() -> None:
    _LIBRARY.define(
        "finish(str name, bool has_backward, Tensor[] values, Tensor[] inputs) -> Tensor[]"
    )
    _LIBRARY.impl("finish", _finish, "PrivateUse1")
    _LIBRARY.impl("finish", _finish_with_autograd, "Autograd")
    torch.library.register_fake("npujax::finish", _copies, lib=_LIBRARY)


def run(operator: Composed, schema: torch.FunctionSchema, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _private.operators.arguments_by_name(schema, args, kwargs)
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    devices.require_one_npu(operator.name, tensors)
    if not operator.is_capturable and queues.is_capturing(tensors[0].device.index):
        _warnings.fails(f"a card cannot capture {operator.name}, which it compiles on demand")
    is_in_place = schema.arguments[0].alias_info is not None
    target = tensors[0] if is_in_place else arguments.pop("out", None)
    inputs = [value for value in arguments.values() if isinstance(value, Tensor)]

    with events.errors_of(operator.name):
        formula = _bound(operator, schema, arguments)
        records = operator.has_backward and torch.is_grad_enabled()
        with torch.set_grad_enabled(records), _private.operators.without_npu_autocast():
            result = formula()
    results = list(result) if isinstance(result, tuple) else [result]
    if operator.has_backward:  # The gradient goes through the formula alone.
        inputs = [tensor.detach() for tensor in inputs]
    values = [value for value in results if value is not None]
    finished = iter(torch.ops.npujax.finish(operator.name, operator.has_backward, values, inputs))
    results = [None if value is None else next(finished) for value in results]

    if target is None:
        return tuple(results) if len(results) > 1 else results[0]
    return _written(target, results[0])


def _bound(
    operator: Composed, schema: torch.FunctionSchema, arguments: dict[str, Any]
) -> Callable[[], Any]:
    by_position, by_keyword = [], {}
    for described in schema.arguments:
        name, value = described.name, arguments.get(described.name)
        if name in operator.out_of_scope:
            if isinstance(value, Tensor) or value not in (described.default_value, []):
                default = described.default_value
                raise NotImplementedError(f"a {name} other than {default!r} is not implemented")
        elif not described.kwarg_only:
            by_position.append(value)
        elif name in arguments:
            by_keyword[name] = value
    return partial(operator.formula, *by_position, **by_keyword)


def _written(target: Tensor, value: Tensor) -> Tensor:
    if target.dtype != value.dtype:
        raise RuntimeError(f"out must have dtype {value.dtype}, but got {target.dtype}")
    if target.shape != value.shape:
        target.resize_(value.shape)
    return target.copy_(value)


def _copies(name: str, has_backward: bool, values: list[Tensor], inputs: list[Tensor]) -> Any:
    return [value.clone(memory_format=torch.contiguous_format) for value in values]


def _finish(name: str, has_backward: bool, values: list[Tensor], inputs: list[Tensor]) -> Any:
    dtypes = [tensor.dtype for tensor in inputs]
    deferred.now_or_later(name, lambda hosts: events.called(name, dtypes), [], values[:1])
    return _copies(name, has_backward, values, inputs)


def _finish_with_autograd(
    name: str, has_backward: bool, values: list[Tensor], inputs: list[Tensor]
) -> list[Tensor]:
    options = name, has_backward, len(values), torch.is_grad_enabled()
    with _private.autograd.allowing_single_level_functions():
        return list(_Finish.apply(options, *values, *inputs))


class _Finish(_private.autograd.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, options: tuple[str, bool, int, bool], *tensors: Tensor) -> Any:
        ctx.operator, ctx.has_backward, count, needs_graph = options
        values, inputs = tensors[:count], tensors[count:]
        ctx.dtypes = [tensor.dtype for tensor in inputs]
        ctx.set_materialize_grads(False)
        # An outer level of `torch.func.grad` must still record the call.
        with torch.set_grad_enabled(needs_graph), _private.autograd.below_autograd():
            return tuple(torch.ops.npujax.finish(ctx.operator, ctx.has_backward, values, inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if not ctx.has_backward:
            raise dispatch.no_derivative(ctx.operator)
        events.called(ctx.operator, ctx.dtypes, is_backward=True)
        return None, *grads, *[None] * len(ctx.dtypes)
