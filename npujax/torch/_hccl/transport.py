"""Moves and reduces CPU tensors of any dtype and layout, over a back end of gloo's.

Gloo itself knows only some dtypes, reads memory in its order, and aborts the process if two ranks
disagree on a size.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from npujax.torch import _private

_TAG = 0x4843434C  # Keeps a collective's messages apart from the program's own.
_ON_INTEGERS: dict[Any, np.ufunc] = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}


class Reduction(NamedTuple):
    kind: Any  # A `ReduceOp.RedOpType`.
    factor: float | Tensor = 1.0  # `PREMUL_SUM`'s.


def _bytes_of(tensor: Tensor) -> Tensor:
    """In the order of the indices. It is a view if the tensor is contiguous."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _fill(target: Tensor, its_bytes: Tensor) -> None:
    target.copy_(its_bytes.view(target.dtype).view(target.shape))


def exchange(backend: Any, sent: dict[int, Tensor], received: dict[int, Tensor]) -> None:
    """Every rank of the group calls it. A tensor's key is the rank at its other end."""
    _check_sizes(backend, sent, received)
    own = backend.rank()
    outgoing = {rank: _bytes_of(tensor) for rank, tensor in sent.items() if tensor.numel()}
    incoming = {rank: _bytes_of(tensor) for rank, tensor in received.items() if tensor.numel()}
    works = [backend.recv([data], rank, _TAG) for rank, data in incoming.items() if rank != own]
    works += [backend.send([data], rank, _TAG) for rank, data in outgoing.items() if rank != own]
    if own in incoming:
        incoming[own].copy_(outgoing[own])
    for work in works:
        work.wait()
    for rank, data in incoming.items():
        if not received[rank].is_contiguous():
            _fill(received[rank], data)


def _check_sizes(backend: Any, sent: dict[int, Tensor], received: dict[int, Tensor]) -> None:
    """Each rank sees all the sizes, and so all raise together."""
    ranks = range(backend.size())
    own = [
        [side[rank].nbytes if rank in side else 0 for rank in ranks] for side in (sent, received)
    ]
    sizes = np.empty((len(ranks), 2, len(ranks)), np.int64)
    backend.allgather(list(torch.from_numpy(sizes)), torch.from_numpy(np.array(own))).wait()
    sending, expecting = sizes[:, 0], sizes[:, 1].T
    for source, target in np.argwhere(sending != expecting):
        raise RuntimeError(
            f"the ranks of a collective disagree: rank {source} sends {sending[source, target]}"
            f" bytes to rank {target}, which expects {expecting[source, target]}"
        )


def to_all(backend: Any, tensor: Tensor) -> dict[int, Tensor]:
    return dict.fromkeys(range(backend.size()), tensor)


def reduced(backend: Any, parts: Sequence[Tensor], reduction: Reduction) -> Tensor:
    """The reduction over the ranks of the parts, flattened and joined."""
    flat = torch.cat([part.reshape(-1) for part in parts])
    if not (flat.is_floating_point() or flat.is_complex()):
        return _reduced_integers(backend, flat, reduction.kind)
    # No rank sends anything here, but each sees whether the others have as many values.
    _check_sizes(backend, to_all(backend, flat), to_all(backend, flat))
    values = flat.float() if flat.itemsize == 1 else flat
    if reduction.kind == ReduceOp.PREMUL_SUM:
        values.mul_(reduction.factor)
    is_a_sum = reduction.kind in (ReduceOp.AVG, ReduceOp.PREMUL_SUM)
    backend.allreduce(values, ReduceOp(ReduceOp.SUM if is_a_sum else reduction.kind)).wait()
    if reduction.kind == ReduceOp.AVG:
        values.div_(backend.size())
    return values.to(flat.dtype)


def _reduced_integers(backend: Any, flat: Tensor, kind: Any) -> Tensor:
    """By NumPy, which has every operation for every width."""
    each_ranks = flat.new_empty(backend.size(), len(flat))
    exchange(backend, to_all(backend, flat), dict(enumerate(each_ranks)))
    values = each_ranks.numpy()
    is_widened = flat.dtype in (torch.bool, torch.uint8)
    total = _ON_INTEGERS[kind].reduce(values, dtype=np.int32 if is_widened else values.dtype)
    if kind == ReduceOp.AVG:  # Towards zero.
        total = (total - np.fmod(total, backend.size())) // backend.size()
    return torch.from_numpy(total.astype(values.dtype))


def send(backend: Any, tensor: Tensor, rank: int, tag: int) -> dist.Work:
    return backend.send([_bytes_of(tensor)], rank, tag)


def receive(target: Tensor, start: Callable[[list[Tensor]], dist.Work]) -> dist.Work:
    data = _bytes_of(target)
    work = start([data])
    if target.is_contiguous():
        return work
    arrived: Any = torch.futures.Future()

    def copy_on_arrival() -> None:
        try:
            work.wait()
            _fill(target, data)
            arrived.set_result([])
        except RuntimeError as error:
            arrived.set_exception(error)

    threading.Thread(target=copy_on_arrival, daemon=True).start()
    return _private.work_from(arrived)
