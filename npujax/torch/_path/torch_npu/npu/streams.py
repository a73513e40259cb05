"""Streams and events. Every operator has finished when it returns, so nothing ever waits."""

import itertools
import threading
import time
from typing import Any

import torch

from npujax.torch import _private
from npujax.torch._device import devices

_ids = itertools.count(1)  # Each device's default stream is 0.
_thread = threading.local()


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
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


class ExternalEvent(Event):
    def reset(self, stream: Any = None) -> None: ...


class Stream(torch.Stream):
    def __new__(
        cls, device: Any = None, priority: int = 0, *, stream_id: int | None = None
    ) -> "Stream":
        return super().__new__(
            cls,
            stream_id=next(_ids) if stream_id is None else stream_id,
            device_index=devices.index_of(device),
            device_type=int(_private.device.DEVICE_TYPE.value),
        )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._contexts: list[StreamContext] = []

    def __enter__(self) -> "Stream":
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._contexts.pop().__exit__()

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None: ...

    def wait_stream(self, stream: Any) -> None: ...


class SyncLaunchStream(Stream): ...


def _current_streams() -> dict[int, Stream]:
    return vars(_thread).setdefault("streams", {})


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    return _current_streams().get(devices.index_of(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    """Its device becomes the current one too."""
    if stream is not None:
        devices.set_current(stream.device_index)
        _current_streams()[stream.device_index] = stream


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        # That of the stream's device, and then that of the current device.
        self.previous = (
            [current_stream(self.stream.device), current_stream()] if self.stream else []
        )
        set_stream(self.stream)

    def __exit__(self, *exception: Any) -> None:
        for previous in self.previous:
            set_stream(previous)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)
