"""Moves and reduces CPU tensors of any dtype and layout, over a back end of gloo's.

Gloo itself knows only some dtypes, reads memory in its order, and aborts the process if two ranks
disagree on a size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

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
# The ranks name these to one another by their places here.
DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_KINDS: list[Any] = [*_ON_INTEGERS, ReduceOp.PREMUL_SUM]
_PURPOSES = ["a copy", *(f"ReduceOp.{kind.name}" for kind in _KINDS)]


class DisagreementError(RuntimeError):
    """Unlike the loss of another rank, this is a fault that the report lists."""


class Reduction(NamedTuple):
    kind: Any  # A `ReduceOp.RedOpType`.
    factor: float | Tensor = 1.0  # `PREMUL_SUM`'s.


def bytes_of(tensor: Tensor) -> Tensor:
    """In the order of the indices. It is a view if the tensor is contiguous."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def fill(target: Tensor, its_bytes: Tensor) -> None:
    target.copy_(its_bytes.view(target.dtype).view(target.shape))


def exchange(
    backend: Any, sent: dict[int, Tensor], received: dict[int, Tensor], kind: Any = None
) -> None:
    """Every rank of the group calls it. A tensor's key is the rank at its other end."""
    _require_agreement(backend, sent, received, kind)
    own = backend.rank()
    outgoing = {rank: bytes_of(tensor) for rank, tensor in sent.items() if tensor.numel()}
    incoming = {rank: bytes_of(tensor) for rank, tensor in received.items() if tensor.numel()}
    works = [backend.recv([data], rank, _TAG) for rank, data in incoming.items() if rank != own]
    works += [backend.send([data], rank, _TAG) for rank, data in outgoing.items() if rank != own]
    if own in incoming:
        incoming[own].copy_(outgoing[own])
    for work in works:
        work.wait()
    for rank, data in incoming.items():
        if not received[rank].is_contiguous():
            fill(received[rank], data)


def _require_agreement(
    backend: Any, sent: dict[int, Tensor], received: dict[int, Tensor], kind: Any
) -> None:
    """On each size and dtype, and on the `kind` of reduction. Each rank sees all, and so raises."""
    ranks = range(backend.size())
    purpose = 0 if kind is None else 1 + _KINDS.index(kind)

    def described(tensor: Tensor | None) -> tuple[int, int, int]:
        if tensor is None or tensor.numel() == 0:
            return 0, 0, purpose
        return tensor.nbytes, DTYPES.index(tensor.dtype), purpose

    own = np.array([[described(side.get(rank)) for rank in ranks] for side in (sent, received)])
    everyones = np.empty((len(ranks), *own.shape), own.dtype)
    backend.allgather(list(torch.from_numpy(everyones)), torch.from_numpy(own)).wait()
    sending, expecting = everyones[:, 0], everyones[:, 1].swapaxes(0, 1)
    for source, target in np.argwhere((sending != expecting).any(-1)):
        given, wanted = _told_apart(sending[source, target], expecting[source, target])
        raise DisagreementError(
            f"the ranks of a collective disagree: rank {source} sends {given} to rank {target},"
            f" which expects {wanted}"
        )


def _told_apart(first: np.ndarray, second: np.ndarray) -> tuple[str, str]:
    """Two descriptions of a tensor, by what most plainly differs between them."""
    (size, dtype, kind), (other_size, other_dtype, other_kind) = first, second
    if kind != other_kind:
        return f"data for {_PURPOSES[kind]}", f"data for {_PURPOSES[other_kind]}"
    if dtype != other_dtype and size and other_size:
        return str(DTYPES[dtype]), str(DTYPES[other_dtype])
    return f"{size} bytes", str(other_size)


def to_all(backend: Any, tensor: Tensor) -> dict[int, Tensor]:
    return dict.fromkeys(range(backend.size()), tensor)


def reduced(backend: Any, parts: Sequence[Tensor], reduction: Reduction) -> Tensor:
    """The reduction over the ranks of the parts, flattened and joined."""
    flat = torch.cat([part.reshape(-1) for part in parts])
    if not (flat.is_floating_point() or flat.is_complex()):
        return _reduced_integers(backend, flat, reduction.kind)
    # No rank sends anything here, but each sees whether the others have the like.
    _require_agreement(backend, to_all(backend, flat), to_all(backend, flat), reduction.kind)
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
    exchange(backend, to_all(backend, flat), dict(enumerate(each_ranks)), kind)
    values = each_ranks.numpy()
    is_widened = flat.dtype in (torch.bool, torch.uint8)
    total = _ON_INTEGERS[kind].reduce(values, dtype=np.int32 if is_widened else values.dtype)
    if kind == ReduceOp.AVG:  # Towards zero.
        total = (total - np.fmod(total, backend.size())) // backend.size()
    return torch.from_numpy(total.astype(values.dtype))
