"""The work of each stream that cannot run when it is called.

Most work runs at once. It is *deferred* in two cases: a stream that is being captured adds it to a
recording, and a stream that waits for an event adds it to a queue.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax.torch import _private, _signals
from npujax.torch._device.pools import Pool
from npujax.torch._private.memory import storage_identity
from npujax.torch._report import events


class StreamId(NamedTuple):
    device: int
    number: int  # Each device's default stream is 0.


class Step(NamedTuple):
    """It holds tensors as they are on the host, and so fixes their memory.

    Attributes:
        written: Those whose values must not be read before it has run.
        is_ready: If it has this, its stream stops here until that holds.
    """

    name: str
    run: Callable[[], Any]
    written: Sequence[Tensor] = ()
    is_ready: Callable[[], bool] | None = None


class Recording:
    """Steps that are kept for later. Without a `pool` it is an update of a task group."""

    def __init__(self, pool: Pool | None) -> None:
        self.pool = pool
        self.steps: list[Step] = []


_thread = threading.local()
_recordings: dict[StreamId, Recording] = {}
_queues: dict[StreamId, deque[Step]] = {}
_running = threading.RLock()  # While a thread holds it, a queue may be moving and not waiting.


def chosen_streams() -> dict[int, Any]:
    """By device, the streams that this thread has made current."""
    return vars(_thread).setdefault("streams", {})


def current(device: int) -> StreamId:
    chosen = chosen_streams().get(device)
    return StreamId(device, 0 if chosen is None else chosen.stream_id)


def is_idle() -> bool:
    """Whether no stream defers its work. Each operator asks this first, since it is quick."""
    return not (_recordings or _queues)


def is_waiting(stream: StreamId) -> bool:
    with _running:
        return stream in _queues


def defers(device: int) -> bool:
    """Whether that device's current stream does."""
    if is_idle():
        return False
    stream = current(device)
    return stream in _recordings or is_waiting(stream)


def recording_of(stream: StreamId) -> Recording | None:
    return _recordings.get(stream)


def is_capturing(device: int) -> bool:
    """Whether that device's current stream is."""
    recording = _recordings.get(current(device))
    return bool(recording and recording.pool)


def record_on(stream: StreamId, recording: Recording) -> None:
    if _recordings.setdefault(stream, recording) is not recording:
        raise RuntimeError("this stream is already in a capture, or in a task group's update")


def stop(recording: Recording) -> None:
    """On the stream where it began, and on those that joined it."""
    for stream, its_own in list(_recordings.items()):
        if its_own is recording:
            del _recordings[stream]


def is_going_on(recording: Recording) -> bool:
    return recording in _recordings.values()


def submit(stream: StreamId, *steps: Step) -> None:
    """They run now, unless the stream defers them or one of them must wait."""
    if recording := _recordings.get(stream):
        recording.steps += steps
        return
    with _running:
        _queues.setdefault(stream, deque()).extend(steps)
        _signals.uninterrupted(_advance)


def _advance() -> None:
    """Runs every queue as far as it goes. A step of one may release another."""
    with _private.operators.inside_a_kernel(), torch.inference_mode():
        while any([_advance_one(stream) for stream in list(_queues)]):  # noqa: C419
            pass


def _advance_one(stream: StreamId) -> bool:
    """Whether any step ran. One that fails takes the rest of its queue with it."""
    queue, has_run = _queues[stream], False
    try:
        while queue and (queue[0].is_ready is None or queue[0].is_ready()):
            step = queue.popleft()
            card.forget_checks(step.written)
            step.run()
            has_run = True
    except BaseException:
        queue.clear()
        raise
    finally:
        if not queue:
            del _queues[stream]
    return has_run


def refuse_waiting(stream: StreamId, what: str) -> NoReturn:
    """For `what` waits until a stream has finished, which this one cannot."""
    if stream in _recordings:
        error = RuntimeError(f"{what} waits for the device, which a capture does not allow")
    else:
        error = RuntimeError(
            f"{what} would hang a card: it needs work that still waits for an ExternalEvent. Each"
            " replay of a graph needs its events recorded, by event.record() or graph.update()"
        )
    events.raised(error, "torch.npu")
    raise error


def require_finished(what: str, device: int, number: int | None = None) -> None:
    """Of the stream with that number, or of all the device's."""
    with _running:
        for stream in [*_recordings, *_queues]:
            if stream.device == device and number in (None, stream.number):
                refuse_waiting(stream, what)


def require_written(what: str, hosts: Iterable[Tensor]) -> None:
    """No step that is waiting, on any stream, may have yet to write these."""
    read = set(map(storage_identity, hosts))
    with _running:
        for stream, queue in _queues.items():
            if any(storage_identity(t) in read for step in queue for t in step.written):
                refuse_waiting(stream, what)
