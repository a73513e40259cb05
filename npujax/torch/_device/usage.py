"""How many bytes each device holds, now and at its peak."""

import weakref
from collections import deque
from typing import Any

from npujax.torch._device import devices

peak = [0] * devices.MOST
_allocated = [0] * devices.MOST
_blocks: dict[weakref.ref, tuple[int, int]] = {}  # Each owner's device and bytes.
# A dead owner's reference lands here. In a `__del__`, Python would swallow a Ctrl-C.
_freed: deque[weakref.ref] = deque()


def add(owner: Any, index: int, nbytes: int) -> None:
    """Counts the bytes for as long as `owner` lives."""
    _blocks[weakref.ref(owner, _freed.append)] = index, nbytes
    _allocated[index] += nbytes
    peak[index] = max(peak[index], allocated(index))


def allocated(index: int) -> int:
    try:
        while True:
            its_index, nbytes = _blocks.pop(_freed.popleft())
            _allocated[its_index] -= nbytes
    except IndexError:  # Asking first whether any is left would race with other threads.
        return _allocated[index]
