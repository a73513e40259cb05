"""How many bytes each device holds, now and at its peak, and how many it may."""

import gc
import os
import weakref
from collections import deque
from typing import Any

import torch

from npujax.torch import _settings
from npujax.torch._device import devices
from npujax.torch._report import events
from npujax.torch._report.writer import size_text

peak = [0] * devices.MOST
refusals = [0] * devices.MOST  # How many times each has been out of memory.
fractions: dict[int, float] = {}  # The shares that `set_per_process_memory_fraction` has set.
_allocated = [0] * devices.MOST
_blocks: dict[weakref.ref, tuple[int, int]] = {}  # Each owner's device and bytes.
# A dead owner's reference lands here. In a `__del__`, Python would swallow a Ctrl-C.
_freed: deque[weakref.ref] = deque()


def add(owner: Any, index: int, nbytes: int) -> None:
    """Counts the bytes for as long as `owner` lives."""
    _blocks[weakref.ref(owner, _freed.append)] = index, nbytes
    _allocated[index] += nbytes
    now = allocated(index)
    limit = _limit(index)
    if limit is None or now <= limit:  # Otherwise they are about to be refused.
        peak[index] = max(peak[index], now)
        events.allocated(index, now)


def allocated(index: int) -> int:
    try:
        while True:
            its_index, nbytes = _blocks.pop(_freed.popleft())
            _allocated[its_index] -= nbytes
    except IndexError:  # Asking first whether any is left would race with other threads.
        return _allocated[index]


def total() -> int:
    """Each device's budget, or without one the host's memory."""
    return _settings.current.memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free(index: int) -> int:
    sharing = [index] if _settings.current.memory else range(devices.count())
    return max(total() - sum(map(allocated, sharing)), 0)


def is_limited() -> bool:
    return bool(_settings.current.memory or fractions)


def _limit(index: int) -> int | None:
    return int(fractions[index] * total()) if index in fractions else _settings.current.memory


def has_room(index: int, nbytes: int) -> bool:
    limit = _limit(index)
    return limit is None or nbytes <= 0 or allocated(index) + nbytes <= limit


def require(index: int, nbytes: int) -> None:
    """Raises a card's error unless the device has room for that many more bytes."""
    if has_room(index, nbytes):
        return
    gc.collect()  # Whether a program fits must not depend on when Python last did this.
    if has_room(index, nbytes):
        return
    refusals[index] += 1
    in_use = allocated(index)
    allowed = f"; {size_text(_limit(index) or 0)} allowed" if index in fractions else ""
    error = torch.OutOfMemoryError(
        f"NPU out of memory. Tried to allocate {size_text(nbytes)} (NPU {index};"
        f" {size_text(total())} total capacity; {size_text(in_use)} already allocated{allowed})"
    )
    events.raised(error, f"npu:{index}")
    raise error
