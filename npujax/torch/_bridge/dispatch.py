"""The three operators of PyTorch's to which all of Ascend's come down, and their autograd."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from npujax._ascend.common.description import ask
from npujax.torch import _private
from npujax.torch._bridge import compute, shapes
from npujax.torch._bridge.call import OPERATORS, Call, parse, split
from npujax.torch._device import deferred, generators
from npujax.torch._report import events

_LIBRARY = _private.dynamo.Library("npujax", "DEF")


def register() -> None:
    _LIBRARY.define("call(str call, Tensor[] tensors, Tensor? stream) -> Tensor[]")
    _LIBRARY.impl("call", compute.compute, "PrivateUse1")
    _LIBRARY.impl("call", _with_autograd, "Autograd")
    torch.library.register_fake("npujax::call", shapes.fake_results, lib=_LIBRARY)

    _LIBRARY.define("update(str call, Tensor(a!)[] written, Tensor[] tensors) -> ()")
    _LIBRARY.impl("update", _update, "PrivateUse1")
    _LIBRARY.impl("update", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake("npujax::update", lambda *arguments: None, lib=_LIBRARY)

    _LIBRARY.define("draw(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
    _LIBRARY.impl("draw", _draw, "PrivateUse1")
    torch.library.register_fake("npujax::draw", lambda like: like.new_empty(2), lib=_LIBRARY)


def results_of(call: Call, tensors: list[Tensor], stream: Tensor | None) -> list[Any]:
    return list(map(compute.unpacked, torch.ops.npujax.call(call.text(), tensors, stream)))


def inner_result(name: str, **given: Any) -> Tensor:
    """The first result of an operator that another is made of."""
    arguments = inspect.signature(OPERATORS[name].function).bind(**given)
    arguments.apply_defaults()
    call, tensors = split(name, arguments.arguments)
    return results_of(call._replace(is_inner=True), tensors, None)[0]


def no_derivative(name: str) -> RuntimeError:
    error = RuntimeError(f"the derivative of {name} is not implemented on a card")
    events.raised(error, name)
    return error


def draw_stream(device: torch.device) -> Tensor:
    """The next seed and offset, as a tensor so that a compiled graph draws again at each run."""
    # A compiler would merge two equal calls of an unknown operator, but never two of `empty`.
    return torch.ops.npujax.draw(torch.empty(0, dtype=torch.int64, device=device))


def _draw(like: Tensor) -> Tensor:
    generator, stream = generators.DEFAULTS[like.device.index], like.new_empty(2)

    def draw(hosts: list[Tensor]) -> None:
        hosts[0].numpy()[:] = generator.next_dropout_stream()

    deferred.now_or_later("draw", draw, [stream])
    return stream


def _update(text: str, written: list[Tensor], tensors: list[Tensor]) -> None:
    compute.update(text, written, tensors)
    torch.autograd.graph.increment_version(written)


def _with_autograd(text: str, tensors: list[Tensor], stream: Tensor | None) -> list[Tensor]:
    function = _function_for(parse(text).name)
    with _private.autograd.allowing_single_level_functions():
        return list(function.apply(text, torch.is_grad_enabled(), stream, *tensors))


@cache
def _function_for(name: str) -> Any:
    """So that profiles and errors name `NpuRmsNormBackward`, and not one node for all."""
    return type(name.title().replace("_", ""), (_Differentiable,), {})


class _Differentiable(_private.autograd.SingleLevelFunction):
    @staticmethod
    def forward(
        ctx: Any, text: str, needs_graph: bool, stream: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        # An outer level of `torch.func.grad` must still record the call.
        with torch.set_grad_enabled(needs_graph), _private.autograd.below_autograd():
            results = torch.ops.npujax.call(text, tensors, stream)
        call = ctx.call = parse(text)
        ctx.set_materialize_grads(False)
        if call.pullbacks:
            ctx.save_for_backward(stream, *tensors)
            return tuple(results)
        autograd = call.operator.autograd
        if autograd.differentiable == 0:
            return tuple(results)
        if autograd.differentiable is not None:
            ctx.mark_non_differentiable(*results[autograd.differentiable :])
        if autograd.unsaved:
            unsaved = ask(autograd.unsaved, call.arguments(tensors))
            named = zip(call.tensor_names, tensors, strict=True)
            tensors = tuple(t.new_zeros(()).expand_as(t) if n in unsaved else t for n, t in named)
        ctx.save_for_backward(stream, *tensors, *(results[i] for i in call.saved_results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        call, needs_grad = ctx.call, ctx.needs_input_grad[3:]
        if call.operator.autograd.differentiable == 0:
            raise no_derivative(call.name)
        used = {i: grad for i, grad in enumerate(grads) if grad is not None}
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        stream, *tensors = ctx.saved_tensors
        # Saved results are constants to autograd, so they cannot serve a second derivative.
        uses_saved = len(tensors) > len(needs_grad) and not torch.is_grad_enabled()
        if not uses_saved:
            tensors = tensors[: len(needs_grad)]
        wanted = [i for i, is_needed in enumerate(needs_grad) if is_needed]
        pullbacks = [*call.pullbacks, (list(used), wanted)]
        pullback = call._replace(pullbacks=pullbacks, uses_saved=uses_saved)
        return None, None, None, *results_of(pullback, [*tensors, *used.values()], stream)


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, target: Tensor, *sources: Tensor) -> Tensor:
        ctx.operator_name = name
        ctx.mark_dirty(target)
        return target

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise no_derivative(ctx.operator_name)


def stop_gradients(name: str, written: list[Tensor], others: list[Tensor]) -> None:
    """Otherwise a backward pass would go through the written tensors as if nothing had changed."""
    sources = [tensor for tensor in others if tensor.requires_grad]
    for target in written:
        if (
            torch.is_grad_enabled()
            and target.is_floating_point()
            and (sources or target.requires_grad)
        ):
            _Overwritten.apply(name, target, *sources)
