"""The memory of graphs.

As on a card, a tensor that dies during a capture gives its block back to the pool, for later steps
and for other graphs that share the pool. The steps go on using it. So graphs of many sizes take
little more memory than the largest.
"""

import weakref
from collections import defaultdict

import torch
from torch import UntypedStorage

from npujax.torch._device import memory, usage


class _Block:
    """Its bytes count against the device for as long as it lives."""

    def __init__(self, nbytes: int, index: int) -> None:
        usage.require(index, nbytes)
        self.nbytes = nbytes
        self.host = zeros(nbytes)
        usage.add(self, index, nbytes)


class Pool:
    def __init__(self) -> None:
        self._free: defaultdict[int, list[_Block]] = defaultdict(list)  # By device.

    def storage(self, nbytes: int, index: int) -> UntypedStorage:
        """It may be larger than was asked."""
        free = self._free[index]
        fitting = [block for block in free if block.nbytes >= nbytes]
        if fitting:
            block = min(fitting, key=lambda block: block.nbytes)
            free.remove(block)
        else:
            block = _Block(nbytes, index)
        storage = memory.borrowing(block.host, index)
        weakref.finalize(storage.memory, free.append, block).atexit = False
        return storage


def zeros(nbytes: int) -> UntypedStorage:
    return torch.ops.aten.zeros([nbytes], dtype=torch.uint8, device="cpu").untyped_storage()
