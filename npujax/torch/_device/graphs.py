"""Captures a stream's work as a graph, and replays it. `torch.npu` has the names that users call.

A *task group* is a run of a graph's steps that a program may replace after the capture.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from npujax.torch._device import queues
from npujax.torch._device.pools import Pool
from npujax.torch._device.queues import Recording, Step, StreamId

PoolHandle = tuple[int, int]

_pool_numbers = itertools.count(1)
_pools: weakref.WeakValueDictionary[PoolHandle, Pool] = weakref.WeakValueDictionary()


def new_pool_handle() -> PoolHandle:
    return 0, next(_pool_numbers)


class Gate:
    """A flag that streams set, wait for and clear. It is an `ExternalEvent`'s."""

    def __init__(self) -> None:
        self.is_open = False

    def open(self, stream: StreamId) -> None:
        queues.submit(stream, Step("record", lambda: setattr(self, "is_open", True)))

    def close(self, stream: StreamId) -> None:
        queues.submit(stream, Step("reset", lambda: setattr(self, "is_open", False)))

    def wait(self, stream: StreamId) -> None:
        queues.submit(stream, Step("wait", lambda: None, is_ready=lambda: self.is_open))


class TaskGroup:
    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps

    def run(self) -> None:
        for step in self.steps:
            step.run()


class Capture(Recording):
    """With `is_automatic`, attention's operators each make a `Task`."""

    def __init__(self, stream: StreamId, pool_handle: PoolHandle, is_automatic: bool) -> None:
        super().__init__(_pools.setdefault(pool_handle, Pool()))
        self.stream, self.pool_handle, self.is_automatic = stream, pool_handle, is_automatic
        self.tasks: list[Task] = []
        self.group_start: int | None = None  # Among the steps, while a task group is open.


class _Update(Recording):
    def __init__(self, group: TaskGroup) -> None:
        super().__init__(None)
        self.group = group


def capture_of(stream: StreamId) -> Capture | None:
    recording = queues.recording_of(stream)
    return recording if isinstance(recording, Capture) else None


def begin_group(stream: StreamId) -> None:
    capture = capture_of(stream)
    if capture is None:
        raise RuntimeError("graph_task_group_begin needs a stream that is being captured")
    if capture.group_start is not None:
        raise RuntimeError("task groups cannot be nested: call graph_task_group_end first")
    capture.group_start = len(capture.steps)


def end_group(stream: StreamId) -> TaskGroup:
    capture = capture_of(stream)
    if capture is None or capture.group_start is None:
        raise RuntimeError("graph_task_group_end needs graph_task_group_begin on the same stream")
    start, capture.group_start = capture.group_start, None
    group = TaskGroup(capture.steps[start:])
    if any(step.is_ready for step in group.steps):
        raise RuntimeError("a task group cannot wait for an event: wait before the group begins")
    written = [tensor for step in group.steps for tensor in step.written]
    capture.steps[start:] = [Step("a task group", group.run, written)]
    return group


def begin_update(stream: StreamId, group: TaskGroup) -> Recording:
    if not isinstance(group, TaskGroup):
        kind = type(group).__name__
        raise TypeError(f"handle must be what graph_task_group_end returned, got {kind}")
    update = _Update(group)
    queues.record_on(stream, update)
    return update


def end_update(stream: StreamId) -> None:
    update = queues.recording_of(stream)
    if not isinstance(update, _Update):
        raise RuntimeError("graph_task_update_end needs graph_task_update_begin on the same stream")
    queues.stop(update)
    old, new = ([step.name for step in steps] for steps in (update.group.steps, update.steps))
    if new != old:
        raise RuntimeError(
            f"an update must call its task group's operators, {old}, with its own stream as the"
            f" current one, but got {new}"
        )
    queues.submit(stream, Step("update", lambda: setattr(update.group, "steps", update.steps)))


class Task:
    """A call in a task group and behind a gate of its own, which can be made again."""

    def __init__(self, call: Callable[..., Any], arguments: Mapping[str, Any], stream: StreamId):
        self._call, self._arguments, self._gate = call, dict(arguments), Gate()
        self._gate.wait(stream)
        self._gate.close(stream)
        begin_group(stream)
        try:
            self.results = call(**arguments)
        finally:
            self._group = end_group(stream)

    def update(self, changes: Mapping[str, Any], stream: StreamId) -> None:
        """`stream` is the current one. A name that the call was not given is ignored."""
        arguments = {name: changes.get(name, old) for name, old in self._arguments.items()}
        update = begin_update(stream, self._group)
        try:
            self._call(**arguments)
        except BaseException:
            queues.stop(update)
            raise
        end_update(stream)
        self._arguments = arguments
        self._gate.open(stream)


def update_tasks(tasks: Sequence[Task], changes: Sequence[Any], stream: StreamId) -> None:
    """`changes` has a dictionary for each task, or one for all."""
    if not isinstance(changes, list | tuple) or not all(isinstance(c, Mapping) for c in changes):
        raise TypeError(f"cpu_update_input must be a list of dictionaries, got {changes!r}")
    if len(changes) not in (1, len(tasks)):
        raise RuntimeError(
            f"cpu_update_input must have one dictionary, or one for each of the {len(tasks)}"
            f" captured calls, but got {len(changes)}"
        )
    for task, its_changes in zip(tasks, itertools.cycle(changes)):
        task.update(its_changes, stream)
