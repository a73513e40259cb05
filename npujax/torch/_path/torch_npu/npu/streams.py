"""Streams and events. An operator has finished when it returns, unless its stream defers it."""

import itertools
import time
from typing import Any

import torch

from npujax.torch import _private
from npujax.torch._device import devices, graphs, queues
from npujax.torch._device.queues import Step, StreamId

_ids = itertools.count(1)  # Each device's default stream is 0.


def id_of(stream: Any) -> StreamId:
    """None is the current stream."""
    if stream is None:
        return queues.current(devices.current())
    return StreamId(stream.device_index, stream.stream_id)


class _Mark:
    """Where an event was recorded. It gets its time when the stream comes to it."""

    def __init__(self, stream: StreamId) -> None:
        self.stream, self.capture = stream, graphs.capture_of(stream)
        self.seconds: float | None = None

    def reach(self) -> None:
        self.seconds = time.perf_counter()

    def is_passed(self) -> bool:
        """A queue that has failed is gone, and so holds nothing back."""
        if self.capture:
            return not queues.is_going_on(self.capture)
        return self.seconds is not None or not queues.is_waiting(self.stream)


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._timed = enable_timing
        self._mark: _Mark | None = None

    def record(self, stream: Any = None) -> None:
        self._mark = mark = _Mark(id_of(stream))
        if queues.is_idle():
            mark.reach()
        elif mark.capture is None:
            queues.submit(mark.stream, Step("record", mark.reach))

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds, on this machine's clock."""
        start, end = (e._mark.seconds if e._timed and e._mark else None for e in (self, end_event))
        if start is None or end is None:
            raise RuntimeError("both events must have enable_timing=True, and be recorded")
        return (end - start) * 1e3

    def query(self) -> bool:
        return self._mark is None or self._mark.is_passed()

    def synchronize(self) -> None:
        if self._mark and not self.query():
            queues.refuse_waiting(self._mark.stream, "Event.synchronize")

    def wait(self, stream: Any = None) -> None:
        """If it was recorded in a capture, the stream's work joins that capture."""
        if self._mark is None or self.query():
            return
        if self._mark.capture:
            queues.record_on(id_of(stream), self._mark.capture)
        else:
            queues.submit(id_of(stream), Step("wait", lambda: None, is_ready=self._mark.is_passed))


class ExternalEvent:
    """A graph may wait for it, and the program record it at any time, once for each replay."""

    def __init__(self) -> None:
        self._gate = graphs.Gate()

    def record(self, stream: Any = None) -> None:
        self._gate.open(id_of(stream))

    def wait(self, stream: Any = None) -> None:
        self._gate.wait(id_of(stream))

    def reset(self, stream: Any = None) -> None:
        self._gate.close(id_of(stream))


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

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        event = Event()
        event.record(stream)
        event.wait(self)

    def query(self) -> bool:
        return not queues.is_waiting(id_of(self))

    def synchronize(self) -> None:
        queues.require_finished("Stream.synchronize", *id_of(self))


class SyncLaunchStream(Stream): ...


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    if torch.compiler.is_dynamo_compiling():  # It knows that name, and cannot follow the rest.
        find: Any = torch.accelerator.current_stream
        return find() if device is None else find(device)
    return queues.chosen_streams().get(devices.index_of(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    """Its device becomes the current one too."""
    if stream is not None:
        devices.set_current(stream.device_index)
        queues.chosen_streams()[stream.device_index] = stream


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
