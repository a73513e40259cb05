"""Runs a `Call` on the memory of `npu` tensors.

A result that is no tensor travels as a CPU tensor: a number has no axes, and None is empty.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax._ascend.common.description import Messages, ask
from npujax.torch import _settings, _warnings
from npujax.torch._bridge import buckets, in_jax, programs, shapes
from npujax.torch._bridge.call import Call, parse
from npujax.torch._device import memory, usage
from npujax.torch._report import events


class _PaddedCallError(Exception):
    pass


def unpacked(result: Tensor) -> Any:
    if not result.is_cpu:
        return result
    return result.item() if result.ndim == 0 else None


def compute(text: str, tensors: list[Tensor], stream: Tensor | None) -> list[Tensor]:
    """`stream` holds the seed and the offset that the device's generator gave, if it gave any."""
    call, index = parse(text), tensors[0].device.index
    with events.errors_of(call.name), in_jax.computing():
        hosts = list(map(memory.on_host, tensors))
        if stream is not None:
            seed, offset = memory.on_host(stream).tolist()
            drawn = {"seed": card.DrawnSeed(seed), "offset": offset}
            call = call._replace(constants={**call.constants, **drawn})
        _count(call, hosts)
        _check(call, hosts)
        results = _padded_or_not(call, hosts, index)
        if call.pullbacks:
            pairs = zip(results, hosts, strict=False)
            results = [None if grad is None else grad.to(host.dtype) for grad, host in pairs]
        return [_packed(result, index) for result in results]


def update(text: str, written: list[Tensor], tensors: list[Tensor]) -> None:
    """Runs an operator that writes in place. Its tensors are `written` and then the others."""
    call = parse(text)
    with events.errors_of(call.name), in_jax.computing():
        hosts = list(map(memory.on_host, [*written, *tensors]))
        _count(call, hosts)
        _check(call, hosts)
        programs.update(call, list(map(in_jax.array_of, hosts)))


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


def _padded_or_not(call: Call, hosts: Sequence[Tensor], index: int) -> list[Any]:
    try:
        results = _in_buckets(call, hosts, index)
    except _PaddedCallError as error:
        _unpadded(call, hosts, index)  # If the call is wrong, this says so with the user's shapes.
        fault = f"{call.name} failed only when it was padded, which is a fault in npujax"
        raise AssertionError(fault) from error.__cause__
    return _unpadded(call, hosts, index) if results is None else results


def _unpadded(call: Call, hosts: Sequence[Tensor], index: int) -> list[Any]:
    if usage.is_limited():
        usage.require(index, shapes.result_bytes(call, hosts))
    return _run(call, hosts)


def _in_buckets(call: Call, hosts: Sequence[Tensor], index: int) -> list[Any] | None:
    """None if the call is to run unpadded."""
    padding = call.padding(hosts)
    if padding is None:
        return None
    if call.operator.execution.check and not call.pullbacks:
        ask(call.operator.execution.check, call.arguments(map(in_jax.array_of, hosts)))
    hosts, constants = list(hosts), dict(call.constants)
    for name, value in padding.changes.items():
        if isinstance(value, np.ndarray):
            hosts[call.tensor_names.index(name)] = torch.from_numpy(value)
        else:
            constants[name] = value
    chosen = buckets.choose(call, padding, hosts)
    if chosen is None:
        return None
    call = call._replace(constants=constants)
    if usage.is_limited():  # Where the padded results would not fit, the true ones still may.
        padded_shapes = list(map(chosen.pad, [host.to("meta") for host in hosts], chosen.inputs))
        if not usage.has_room(index, shapes.result_bytes(call, padded_shapes)):
            return None
    try:
        results = _run(call, list(map(chosen.pad, hosts, chosen.inputs)))
    except (TypeError, ValueError) as error:
        raise _PaddedCallError from error
    return [chosen.cut(i, r) if isinstance(r, Tensor) else r for i, r in enumerate(results)]


def _packed(result: Any, index: int) -> Tensor:
    if isinstance(result, Tensor):
        return memory.on_device(result, index)
    return torch.tensor([] if result is None else result, dtype=torch.int64, device="cpu")
