"""The kernels of `torch.ops.c10d` on `npu`.

The functions below take the arguments of their operators, with every tensor on the host.
"""

import threading
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npujax._ascend.common import card
from npujax.torch import _private
from npujax.torch._device import memory, queues
from npujax.torch._hccl import groups, jobs, limits, messages
from npujax.torch._hccl.transport import DisagreementError, Reduction, exchange, reduced, to_all
from npujax.torch._report import events

_LIBRARY = _private.dynamo.Library("c10d", "IMPL")
_thread = threading.local()
# Each back end's newest collective in the background. They must run in the order of their calls.
_newest: weakref.WeakKeyDictionary[Any, jobs.Job] = weakref.WeakKeyDictionary()


def register() -> None:
    groups.register()
    jobs.register()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of kernels that are replaced.
        for op in _private.operators.operators_with("PrivateUse1", namespace="c10d"):
            _LIBRARY.impl(op, partial(_run, op), "PrivateUse1")
    _private.collectives.watch_premul_factors(lambda factor: setattr(_thread, "factor", factor))


def _run(op: _private.operators.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    collective, schema = _private.operators.name_of(op), _private.operators.schema_of(op)
    arguments = _private.operators.arguments_by_name(schema, args, kwargs)
    backend = _private.collectives.backend_of(arguments.pop("process_group"), torch.device("npu"))
    if "reduce_op" in arguments:
        arguments["reduce_op"] = _reduction(arguments["reduce_op"])
    with _private.operators.inside_a_kernel(), torch.no_grad():
        with events.errors_of("hccl"):
            limits.check(collective, arguments)
        if isinstance(backend, groups.ProcessGroupHCCL):
            backend.has_communicated = True
        written = args[0]
        results = _private.operators.tree_leaves(written)
        if stream := _deferring_stream(arguments):
            work = _deferred(collective, backend, arguments, results, stream)
        else:
            work = _started(collective, backend, arguments, results)
    return (written, work.boxed()) if len(schema.returns) == 2 else work.boxed()


def _started(collective: str, backend: Any, arguments: dict[str, Any], results: list[Any]) -> Any:
    on_host = _private.operators.tree_map_only(Tensor, memory.on_host, arguments)
    card.forget_checks(map(memory.on_host, results))
    if collective in _POINT_TO_POINT:
        finish = _POINT_TO_POINT[collective](backend, **on_host)
        return jobs.Job().start(finish, results, is_awaited_at_exit=False)
    earlier = _newest.pop(backend, None)
    task = partial(_after, earlier, partial(_COLLECTIVES[collective], backend, **on_host))
    if arguments.get("async_op"):
        return _in_the_background(task, backend, arguments, results)
    return _at_once(task, results)


def _deferring_stream(arguments: dict[str, Any]) -> queues.StreamId | None:
    if queues.is_idle():
        return None
    leaves = _private.operators.tree_leaves(arguments)
    index = next(leaf for leaf in leaves if isinstance(leaf, Tensor)).device.index
    return queues.current(index) if queues.defers(index) else None


def _deferred(
    collective: str,
    backend: Any,
    arguments: dict[str, Any],
    results: list[Any],
    stream: queues.StreamId,
) -> Any:
    """Its `Work` is done at once, since whatever waits for that is later in the same stream."""
    if collective == "barrier":
        queues.refuse_waiting(stream, "a barrier")
    if collective in _POINT_TO_POINT:
        raise NotImplementedError("send and recv in a graph, or behind one, are not implemented")
    on_host = _private.operators.tree_map_only(Tensor, memory.fixed_on_host, arguments)
    task = partial(_COLLECTIVES[collective], backend, **on_host)

    def run() -> None:
        with events.errors_of("hccl", DisagreementError):
            _after(_newest.pop(backend, None), task)

    queues.submit(stream, queues.Step(collective, run, list(map(memory.on_host, results))))
    return _finished_work(results)


def _after(earlier: jobs.Job | None, collective: Callable[[], None]) -> None:
    if earlier:
        earlier.is_over.wait()
    collective()


def _at_once(task: Callable[[], None], results: list[Any]) -> Any:
    with events.errors_of("hccl", DisagreementError):
        task()
    return _finished_work(results)


def _finished_work(results: list[Any]) -> Any:
    done: Any = torch.futures.Future()
    done.set_result(results)
    return _private.collectives.work_from(done)


def _in_the_background(
    task: Callable[[], None], backend: Any, arguments: dict[str, Any], results: list[Any]
) -> Any:
    """Any use of its tensors waits for it, so a program cannot see that it is unfinished."""
    job = _newest[backend] = jobs.Job()
    for value in _private.operators.tree_leaves(arguments):
        if isinstance(value, Tensor):
            memory.reserve(value, job.wait_before_use)
    return job.start(task, results, is_awaited_at_exit=True)


def _reduction(boxed: Any) -> Reduction:
    kind = dist.ReduceOp.RedOpType(boxed.op())
    if kind != dist.ReduceOp.PREMUL_SUM:
        return Reduction(kind)
    factor = vars(_thread).pop("factor", None)
    if factor is None:
        raise NotImplementedError("the stand-in has PREMUL_SUM only in torch.distributed's calls")
    return Reduction(kind, factor.item() if isinstance(factor, Tensor) else factor)


def _by_rank(backend: Any, name: str, tensors: Any) -> dict[int, Tensor]:
    rule = f"{name} must have one entry for each of the {backend.size()} ranks"
    card.require(len(tensors) == backend.size(), rule, len(tensors))
    return dict(enumerate(tensors))


def _check_whole_and_part(backend: Any, whole: Tensor, part: Tensor) -> None:
    """A card compares no shapes, so the whole may be the parts joined, stacked or flattened."""
    rule = "output tensor must have the same type as input tensor"
    card.require(whole.dtype == part.dtype, rule, f"{whole.dtype} and {part.dtype}")
    rule = f"the larger tensor must have {backend.size()} times the elements of the smaller"
    counts = f"{whole.numel()} and {part.numel()}"
    card.require(whole.numel() == backend.size() * part.numel(), rule, counts)


def _write(target: Tensor, flat: Tensor) -> None:
    target.copy_(flat.view(target.shape))


def _all_reduce(backend: Any, tensors: list[Tensor], reduce_op: Reduction, **_: Any) -> None:
    for tensor in tensors:
        _write(tensor, reduced(backend, [tensor], reduce_op))


def _reduce(
    backend: Any, tensors: list[Tensor], reduce_op: Reduction, root_rank: int, **_: Any
) -> None:
    total = reduced(backend, tensors, reduce_op)
    if backend.rank() == root_rank:
        _write(tensors[0], total)


def _reduce_scatter(
    backend: Any,
    output_tensors: list[Tensor],
    input_tensors: list[list[Tensor]],
    reduce_op: Reduction,
    **_: Any,
) -> None:
    (output,), (parts,) = output_tensors, input_tensors
    own = _by_rank(backend, "input_list", parts)[backend.rank()]
    rule = f"output must have the {own.numel()} elements of this rank's input"
    card.require(output.numel() == own.numel(), rule, output.numel())
    totals = reduced(backend, parts, reduce_op).split([part.numel() for part in parts])
    _write(output, totals[backend.rank()])


def _reduce_scatter_tensor(
    backend: Any, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Reduction, **_: Any
) -> None:
    _check_whole_and_part(backend, input_tensor, output_tensor)
    totals = reduced(backend, [input_tensor], reduce_op).tensor_split(backend.size())
    _write(output_tensor, totals[backend.rank()])


def _broadcast(backend: Any, tensors: list[Tensor], root_rank: int, **_: Any) -> None:
    (tensor,) = tensors
    sent = to_all(backend, tensor) if backend.rank() == root_rank else {}
    exchange(backend, sent, {root_rank: tensor})


def _all_gather(
    backend: Any, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], **_: Any
) -> None:
    (parts,), (own,) = output_tensors, input_tensors
    exchange(backend, to_all(backend, own), _by_rank(backend, "tensor_list", parts))


def _all_gather_coalesced(
    backend: Any, output_lists: list[list[Tensor]], input_list: list[Tensor], **_: Any
) -> None:
    for own, *parts in zip(input_list, *output_lists, strict=True):
        _all_gather(backend, [parts], [own])


def _all_gather_into_tensor(
    backend: Any, output_tensor: Tensor, input_tensor: Tensor, **_: Any
) -> None:
    _check_whole_and_part(backend, output_tensor, input_tensor)
    whole = output_tensor.contiguous()
    _all_gather(backend, [list(whole.view(-1).tensor_split(backend.size()))], [input_tensor])
    output_tensor.copy_(whole)


def _gather(
    backend: Any,
    output_tensors: list[list[Tensor]],
    input_tensors: list[Tensor],
    root_rank: int,
    **_: Any,
) -> None:
    is_root = backend.rank() == root_rank
    received = _by_rank(backend, "gather_list", output_tensors[0]) if is_root else {}
    exchange(backend, {root_rank: input_tensors[0]}, received)


def _scatter(
    backend: Any,
    output_tensors: list[Tensor],
    input_tensors: list[list[Tensor]],
    root_rank: int,
    **_: Any,
) -> None:
    is_root = backend.rank() == root_rank
    sent = _by_rank(backend, "scatter_list", input_tensors[0]) if is_root else {}
    exchange(backend, sent, {root_rank: output_tensors[0]})


def _all_to_all(backend: Any, output_tensors: Any, input_tensors: Any, **_: Any) -> None:
    sent = _by_rank(backend, "the input", input_tensors)
    exchange(backend, sent, _by_rank(backend, "the output", output_tensors))


def _all_to_all_single(
    backend: Any,
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    **_: Any,
) -> None:
    def split(tensor: Tensor, sizes: list[int]) -> Any:
        if not sizes:
            rule = f"the first axis must divide equally among {backend.size()} ranks"
            card.require(len(tensor) % backend.size() == 0, rule, len(tensor))
        return tensor.split(sizes) if sizes else tensor.tensor_split(backend.size())

    # A copy, since the input may be the output too.
    _all_to_all(backend, split(output, output_split_sizes), split(input.clone(), input_split_sizes))


def _barrier(backend: Any, timeout: int, **_: Any) -> None:
    options = dist.BarrierOptions()
    options.timeout = timedelta(milliseconds=timeout)
    backend.barrier(options).wait()


def _for_each_pair(
    collective: Callable[..., None],
    backend: Any,
    outputs: list[Tensor],
    inputs: list[Tensor],
    **options: Any,
) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        collective(backend, output, input, **options)


_COLLECTIVES: dict[str, Callable[..., None]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "reduce_": _reduce,
    "reduce_scatter_": _reduce_scatter,
    "_reduce_scatter_base_": _reduce_scatter_tensor,
    "reduce_scatter_tensor_coalesced_": partial(_for_each_pair, _reduce_scatter_tensor),
    "broadcast_": _broadcast,
    "allgather_": _all_gather,
    "allgather_coalesced_": _all_gather_coalesced,
    "_allgather_base_": _all_gather_into_tensor,
    "allgather_into_tensor_coalesced_": partial(_for_each_pair, _all_gather_into_tensor),
    "gather_": _gather,
    "scatter_": _scatter,
    "alltoall_": _all_to_all,
    "alltoall_base_": _all_to_all_single,
    "barrier": _barrier,
}


def _send(backend: Any, tensors: list[Tensor], dst: int, tag: int) -> Any:
    return messages.send(backend, tensors[0], dst, tag)


def _recv(backend: Any, tensors: list[Tensor], src: int, tag: int) -> Any:
    return messages.receive(backend, tensors[0], lambda data: backend.recv(data, src, tag))


def _recv_from_any(backend: Any, tensors: list[Tensor], tag: int) -> Any:
    return messages.receive(backend, tensors[0], lambda data: backend.recv_anysource(data, tag))


_POINT_TO_POINT: dict[str, Callable[..., Any]] = {
    "send": _send,
    "recv_": _recv,
    "recv_any_source_": _recv_from_any,
}
