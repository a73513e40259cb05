"""Turns a call into a step of its stream, whose results get their memory before it has run."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax._ascend.common import card
from npujax.torch import _private
from npujax.torch._device import memory, pools, queues
from npujax.torch._private.operators import OpOverload

_ONLY_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# What these save for their backward passes has other shapes on the CPU than on the device "meta".
_SIZED_BY_DEVICE = re.compile("batch_norm|^_embedding_bag")
_NEEDING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def new_storage(nbytes: int, index: int) -> UntypedStorage:
    """For a result on that device, whose current stream defers its work."""
    recording = queues.recording_of(queues.current(index))
    if recording and recording.pool and nbytes > 0:
        return recording.pool.storage(nbytes, index)
    return memory.storage_over(pools.zeros(nbytes), index)


def new_tensor(shape: Sequence[int], dtype: torch.dtype, index: int) -> Tensor:
    storage = new_storage(math.prod(shape) * dtype.itemsize, index)
    layout = torch.ops.aten.empty(shape, dtype=dtype, device="meta")
    return memory.on_device(layout, index, storage)


def now_or_later(
    name: str,
    run: Callable[[list[Tensor]], Any],
    written: Sequence[Tensor],
    others: Sequence[Tensor] = (),
) -> None:
    """For work that makes no new tensor. `run` gets all the tensors, on the host and in order."""
    tensors = [*written, *others]
    index = tensors[0].device.index
    with _private.operators.inside_a_kernel():
        if not queues.defers(index):
            hosts = list(map(memory.on_host, tensors))
            card.forget_checks(hosts[: len(written)])
            run(hosts)
            return
        hosts = list(map(memory.fixed_on_host, tensors))
    step = queues.Step(name, partial(run, hosts), hosts[: len(written)])
    queues.submit(queues.current(index), step)


def submit(
    op: OpOverload,
    compute: Callable[[dict[str, Any]], Any],
    arguments: dict[str, Any],
    written: Collection[int],
    allocate: Callable[[int], UntypedStorage],
    stream: queues.StreamId,
) -> Any:
    """Gives the operator's results on the host, with their values yet to come.

    Args:
        compute: Runs the operator on `arguments`, which are on the host.
        written: The identities of the tensors that it writes.
        allocate: Gives a new result that many bytes on the host.
    """
    name, tensors = _private.operators.name_of(op), _tensors_in(list(arguments.values()))
    if name == "copy_" and tensors[0].shape == tensors[1].shape:  # The commonest needs no outline.
        queues.submit(stream, queues.Step(name, partial(compute, arguments), tensors[:1]))
        return tensors[0]
    shapes, outline = _outline(op, arguments, stream)
    targets = {id(shapes[id(tensor)]): tensor for tensor in tensors if id(tensor) in written}
    for target in targets.values():
        if target.shape != shapes[id(target)].shape:  # It is an `out`.
            target.resize_(shapes[id(target)].shape)

    def with_memory(shape: Tensor) -> Tensor:
        if id(shape) in targets:
            return targets[id(shape)]
        host = allocate(shape.untyped_storage().nbytes())
        return memory.lay_out(memory.empty(shape.dtype, "cpu"), host, shape)

    results = with_tensors(outline, with_memory)
    if name not in _ONLY_ALLOCATING:
        places = _tensors_in(results)
        run = partial(_compute_into, places, compute, arguments)
        queues.submit(stream, queues.Step(name, run, [*targets.values(), *places]))
    return results


# These two take a tenth of the time of PyTorch's functions for trees.


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, dict):
        return {name: with_tensors(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [with_tensors(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if isinstance(value, Tensor) else value


def _outline(
    op: OpOverload, arguments: dict[str, Any], stream: queues.StreamId
) -> tuple[dict[int, Tensor], Any]:
    """A call on tensors of the same shapes: those, by their originals' ids, and its results."""
    name = _private.operators.name_of(op)
    if not _SIZED_BY_DEVICE.search(name):
        try:
            return _call_on_zeros(op, arguments, "meta")
        except RuntimeError as error:
            if not _NEEDING_VALUES.isdisjoint(op.tags):
                queues.refuse_waiting(stream, "item()" if name == "_local_scalar_dense" else name)
            if not isinstance(error, NotImplementedError):
                raise
    return _call_on_zeros(op, arguments, "cpu")


def _call_on_zeros(
    op: OpOverload, arguments: dict[str, Any], device: str
) -> tuple[dict[int, Tensor], Any]:
    def zeros_like(tensor: Tensor) -> Tensor:
        layout = tensor.shape, tensor.stride()
        blank = torch.ops.aten.empty_strided(*layout, dtype=tensor.dtype, device=device)
        return blank if blank.is_meta else blank.zero_()

    zeros = {id(tensor): zeros_like(tensor) for tensor in _tensors_in(list(arguments.values()))}
    arguments = with_tensors(arguments, lambda tensor: zeros[id(tensor)])
    changes = {"device": torch.device(device), "generator": None}
    for described in _private.operators.schema_of(op).arguments:
        if described.name in changes:
            arguments[described.name] = changes[described.name]
    return zeros, op(**arguments)


def _compute_into(
    places: list[Any], compute: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]
) -> None:
    for place, result in zip(places, _tensors_in(compute(arguments)), strict=True):
        if place is not result:
            place.copy_(result)
