"""Runs a `Call` on the memory of `npu` tensors.

A result that is no tensor travels as a CPU tensor: a number has no axes, and None is empty.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax._ascend.common.description import Messages, ask
from npujax.torch import _private, _settings, _warnings
from npujax.torch._bridge import in_jax, plans, programs, shapes
from npujax.torch._bridge.call import Call, parse
from npujax.torch._bridge.plans import Operands, Plan
from npujax.torch._device import deferred, memory, queues, usage
from npujax.torch._report import events


def unpacked(result: Tensor) -> Any:
    if not result.is_cpu:
        return result
    return result.item() if result.ndim == 0 else None


def compute(text: str, tensors: list[Tensor], stream: Tensor | None) -> list[Tensor]:
    """`stream` holds the seed and the offset that the device's generator gave, if it gave any."""
    call, index = parse(text), tensors[0].device.index
    if queues.defers(index):
        return _deferred(text, tensors, stream)
    with events.errors_of(call.name), in_jax.computing():
        hosts = list(map(memory.on_host, tensors))
        drawn = None if stream is None else memory.on_host(stream)
        return [_packed(result, index) for result in _results(text, hosts, drawn, index)]


def _results(text: str, hosts: list[Tensor], drawn: Tensor | None, index: int | None) -> list[Any]:
    """They must fit in the memory of the device with that `index`, unless it is None."""
    call = parse(text)
    if drawn is not None:
        seed, offset = drawn.tolist()
        numbers = {"seed": card.DrawnSeed(seed), "offset": offset}
        call = call._replace(constants={**call.constants, **numbers})
    _count(call, hosts)
    _check(call, hosts)
    results = _padded_or_not(Operands(call, hosts), plans.of(text, hosts), index)
    if not call.pullbacks:
        return results
    pairs = zip(results, hosts, strict=False)
    return [None if grad is None else grad.to(host.dtype) for grad, host in pairs]


def _deferred(text: str, tensors: list[Tensor], stream: Tensor | None) -> list[Tensor]:
    call, index = parse(text), tensors[0].device.index
    with events.errors_of(call.name), _private.operators.inside_a_kernel():
        results = shapes.empty_results(
            text, tensors, stream, partial(deferred.new_tensor, index=index)
        )
        hosts = list(map(memory.fixed_on_host, tensors))
        drawn = None if stream is None else memory.fixed_on_host(stream)
        places = [None if result.is_cpu else memory.fixed_on_host(result) for result in results]

    def run() -> None:
        with events.errors_of(call.name), in_jax.computing():
            for place, value in zip(places, _results(text, hosts, drawn, None), strict=True):
                if place is not None:
                    place.copy_(value)

    written = [place for place in places if place is not None]
    queues.submit(queues.current(index), queues.Step(call.name, run, written))
    return results


def update(text: str, written: list[Tensor], tensors: list[Tensor]) -> None:
    """Runs an operator that writes in place. Its tensors are `written` and then the others."""
    call, count = parse(text), len(written)

    def run(hosts: list[Tensor]) -> None:
        with events.errors_of(call.name), in_jax.computing():
            _count(call, hosts)
            _check(call, hosts)
            _write(Operands(call, hosts), plans.of(text, hosts), count)

    deferred.now_or_later(call.name, run, written, tensors)


def _count(call: Call, hosts: Sequence[Tensor]) -> None:
    if not call.is_inner:
        own = hosts[: len(call.tensor_names)]  # A backward pass has the gradients after these.
        events.called(call.name, (host.dtype for host in own), is_backward=bool(call.pullbacks))


def _check(call: Call, hosts: Sequence[Tensor]) -> None:
    rules, arguments = call.operator.card, call.arguments(hosts)

    def messages(rule: Messages | None) -> Iterable[str]:
        return ask(rule, arguments) if rule else ()

    if call.pullbacks:
        for message in messages(rules.backward_warnings):
            _warnings.fails(message)
        return
    if rules.limits:
        ask(rules.limits, arguments)
    for message in messages(rules.warnings):
        _warnings.fails(message)
    if _settings.current.chip != "950":
        for feature in messages(rules.needs_950):
            _warnings.fails(f"{call.name} with {feature} needs an Ascend 950")
    for message in messages(rules.differences):
        _warnings.differs(message)


def _run(call: Call, hosts: Sequence[Tensor]) -> list[Any]:
    # Awaited here, since the caller may go on to overwrite what JAX is reading.
    results = jax.block_until_ready(programs.run(call, list(map(in_jax.array_of, hosts))))
    return [torch.from_dlpack(r) if isinstance(r, jax.Array) else r for r in results]


def _padded_or_not(given: Operands, plan: Plan, index: int | None) -> list[Any]:
    def unpadded() -> list[Any]:
        if index is not None and usage.is_limited():
            usage.require(index, plan.result_bytes)
        return _run(*given)

    if plan.buckets is None:
        return unpadded()
    _check_before_padding(given)
    if not _has_room_for_padding(plan, index):
        return unpadded()
    padded = plan.padded(given)
    with _blaming_the_padding(given.call, unless=unpadded):
        results = _run(*padded)
    return [plan.buckets.cut(i, r) if isinstance(r, Tensor) else r for i, r in enumerate(results)]


def _write(given: Operands, plan: Plan, count: int) -> None:
    """The first `count` tensors are written."""

    def unpadded() -> None:
        programs.update(given.call, list(map(in_jax.array_of, given.hosts)))

    if plan.buckets is None:
        return unpadded()
    _check_before_padding(given)
    padded = plan.padded(given)
    with _blaming_the_padding(given.call, unless=unpadded):
        programs.update(padded.call, list(map(in_jax.array_of, padded.hosts)))
    for index, target in enumerate(given.hosts[:count]):
        written = padded.hosts[index]
        if written.data_ptr() != target.data_ptr():  # It is a copy.
            target.copy_(plan.buckets.unpad(index, written))


def _check_before_padding(given: Operands) -> None:
    call, check = given.call, given.call.operator.execution.check
    if check and not call.pullbacks:
        ask(check, call.arguments(map(in_jax.array_of, given.hosts)))


def _has_room_for_padding(plan: Plan, index: int | None) -> bool:
    """Where the padded results would not fit, the true ones still may."""
    if index is None or not usage.is_limited():
        return True
    return usage.has_room(index, plan.padded_result_bytes)


@contextmanager
def _blaming_the_padding(call: Call, unless: Callable[[], Any]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        unless()  # If the call is wrong, this says so with the user's shapes.
        fault = f"{call.name} failed only when it was padded, which is a fault in npujax"
        raise AssertionError(fault) from error


def _packed(result: Any, index: int) -> Tensor:
    if isinstance(result, Tensor):
        return memory.on_device(result, index)
    return torch.tensor([] if result is None else result, dtype=torch.int64, device="cpu")
