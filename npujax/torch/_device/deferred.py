"""Turns a call into a step of its stream, whose results get their memory before it has run."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from npujax.torch import _private
from npujax.torch._device import memory, pools, queues
from npujax.torch._private.operators import OpOverload, tree_leaves, tree_map_only

_ONLY_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NEEDING_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def new_storage(nbytes: int, index: int) -> UntypedStorage:
    """For a result on that device, whose current stream defers its work."""
    recording = queues.recording_of(queues.current(index))
    if recording and recording.pool and nbytes > 0:
        return recording.pool.storage(nbytes, index)
    return memory.storage_over(pools.zeros(nbytes), index)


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
            run(list(map(memory.on_host, tensors)))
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
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    shapes = {id(tensor): _shape_alone(tensor) for tensor in tensors}
    outline = _outline(op, tree_map_only(Tensor, lambda t: shapes[id(t)], arguments), stream)
    targets = {id(shapes[id(tensor)]): tensor for tensor in tensors if id(tensor) in written}
    for target in targets.values():
        if target.shape != shapes[id(target)].shape:  # It is an `out`.
            target.resize_(shapes[id(target)].shape)

    def with_memory(shape: Tensor) -> Tensor:
        if id(shape) in targets:
            return targets[id(shape)]
        host = allocate(shape.untyped_storage().nbytes())
        return memory.lay_out(memory.empty(shape.dtype, "cpu"), host, shape)

    results = tree_map_only(Tensor, with_memory, outline)
    name = _private.operators.name_of(op)
    if name not in _ONLY_ALLOCATING:
        places = tree_leaves(results)
        changed = [*targets.values(), *(t for t in places if isinstance(t, Tensor))]
        run = partial(_compute_into, places, compute, arguments)
        queues.submit(stream, queues.Step(name, run, changed))
    return results


def _shape_alone(tensor: Tensor) -> Tensor:
    layout = tensor.shape, tensor.stride()
    return torch.ops.aten.empty_strided(*layout, dtype=tensor.dtype, device="meta")


def _outline(op: OpOverload, arguments: dict[str, Any], stream: queues.StreamId) -> Any:
    """The results' shapes, from the arguments'."""
    names = [argument.name for argument in _private.operators.schema_of(op).arguments]
    changes = {"device": torch.device("meta"), "generator": None}
    try:
        return op(**arguments | {name: changes[name] for name in changes if name in names})
    except RuntimeError:
        if _NEEDING_VALUES.isdisjoint(op.tags):
            raise
    name = _private.operators.name_of(op)
    queues.refuse_waiting(stream, "item()" if name == "_local_scalar_dense" else name)


def _compute_into(
    places: list[Any], compute: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]
) -> None:
    results = compute(arguments)
    fill(places, results if isinstance(results, list | tuple) else [results])


def fill(places: Collection[Any], results: Collection[Any]) -> None:
    """Copies a step's results to the memory that they were given."""
    for place, result in zip(places, results, strict=True):
        if isinstance(place, Tensor) and isinstance(result, Tensor) and place is not result:
            place.copy_(result)
