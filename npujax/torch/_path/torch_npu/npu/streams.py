"""Streams and events. Every operator has finished when it returns, so nothing ever waits."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from npujax.torch import _devices


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter() if self._timed else None

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds, on this machine's clock."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("both events must have enable_timing=True, and be recorded")
        return (end_event._seconds - self._seconds) * 1e3

    def query(self) -> bool:
        return True

    def synchronize(self) -> None: ...

    def wait(self, stream: Any = None) -> None: ...


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0) -> "Stream":
        index = _devices.index_of(device)
        kind = int(torch._C._autograd.DeviceType.PrivateUse1.value)
        return super().__new__(cls, stream_id=0, device_index=index, device_type=kind)

    def __init__(self, device: Any = None, priority: int = 0) -> None: ...

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None: ...


def current_stream(device: Any = None) -> Stream:
    return Stream(device)


default_stream = current_stream


def stream(stream: Stream | None) -> AbstractContextManager[None]:
    return nullcontext()
