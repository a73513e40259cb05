"""`send` and `recv`. Each end tells the other what it has, since gloo would not notice a mismatch.

The sender's header travels under the program's tag. The data, and the receiver's header, travel
under tags that it names, so that several messages may be on their way at once.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npujax.torch._hccl.transport import DTYPES, DisagreementError, bytes_of, fill

_FIRST_TAG, _TAG_PAIRS = 0x50000000, 2**24
_message_numbers = itertools.count()


def _header(backend: Any, tensor: Tensor, data_tag: int = 0) -> Tensor:
    fields = [backend.rank(), data_tag, tensor.numel(), DTYPES.index(tensor.dtype)]
    return torch.tensor(fields, dtype=torch.int64, device="cpu")


def _require_alike(sent: Tensor, expected: Tensor) -> None:
    source, _, count, dtype = sent.tolist()
    target, _, expected_count, expected_dtype = expected.tolist()
    if (count, dtype) != (expected_count, expected_dtype):
        raise DisagreementError(
            f"the two ends of a message disagree: rank {source} sends {count} values of"
            f" {DTYPES[dtype]} to rank {target}, which expects {expected_count} of"
            f" {DTYPES[expected_dtype]}"
        )


def send(backend: Any, tensor: Tensor, rank: int, tag: int) -> Callable[[], None]:
    """Begins it, and returns what finishes it."""
    data_tag = _FIRST_TAG + 2 * (next(_message_numbers) % _TAG_PAIRS)
    sent = _header(backend, tensor, data_tag)
    expected = sent.clone()
    works = [backend.send([sent], rank, tag), backend.recv([expected], rank, data_tag + 1)]
    if tensor.numel():
        works.append(backend.send([bytes_of(tensor)], rank, data_tag))

    def finish() -> None:
        for work in works:
            work.wait()
        _require_alike(sent, expected)

    return finish


def receive(
    backend: Any, target: Tensor, start: Callable[[list[Tensor]], dist.Work]
) -> Callable[[], int]:
    """The same. `start` begins to receive the header, and the sender's rank is the last result."""
    expected = _header(backend, target)
    sent = expected.clone()
    arrival = start([sent])

    def finish() -> int:
        arrival.wait()
        source, data_tag, count, dtype = sent.tolist()
        fits = (count, DTYPES[dtype]) == (target.numel(), target.dtype)
        # What does not fit is taken too, so that the sender is not left waiting.
        data = bytes_of(target if fits else target.new_empty(count, dtype=DTYPES[dtype]))
        reply = backend.send([expected], source, data_tag + 1)
        if count:
            backend.recv([data], source, data_tag).wait()
        reply.wait()
        _require_alike(sent, expected)
        if not target.is_contiguous():
            fill(target, data)
        return source

    return finish
