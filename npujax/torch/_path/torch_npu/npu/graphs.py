"""Graphs: work that is captured once, and replayed with none of the program's Python."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from npujax.torch import _missing
from npujax.torch._device import devices, graphs, queues

from . import options
from .streams import Stream, StreamContext, id_of

_ERROR_MODES = "global", "thread_local", "relaxed"


class NPUGraph:
    def __init__(self) -> None:
        self.auto_dispatch_capture = False
        self._capture: graphs.Capture | None = None

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        stream = id_of(None)
        if capture_error_mode not in _ERROR_MODES:
            modes = ", ".join(_ERROR_MODES)
            raise RuntimeError(f"capture_error_mode must be {modes}, got {capture_error_mode!r}")
        if os.environ.get("TASK_QUEUE_ENABLE") == "2" or options.get_task_queue_enable() == 2:
            raise RuntimeError("a graph cannot be captured with TASK_QUEUE_ENABLE=2; use 1 or 0")
        if self._capture:
            raise RuntimeError("this graph has been captured already: call reset() first")
        if stream.number == 0:
            raise RuntimeError("a graph must be captured on a non-default stream")
        handle = graphs.new_pool_handle() if pool is None else tuple(pool)
        capture = graphs.Capture(stream, handle, self.auto_dispatch_capture)
        queues.record_on(stream, capture)
        self._capture = capture

    def capture_end(self) -> None:
        capture = self._capture
        if not (capture and queues.is_going_on(capture)):
            raise RuntimeError("capture_end needs a capture that has begun")
        if id_of(None) != capture.stream:
            raise RuntimeError("a capture must end on the same stream that it began on")
        queues.stop(capture)
        if capture.group_start is not None:
            self.reset()
            raise RuntimeError("the capture ended before graph_task_group_end")

    def replay(self) -> None:
        """It returns at the first event that has not been recorded, and goes on when that is."""
        capture = self._finished("replay")
        queues.submit(queues.current(capture.stream.device), *capture.steps)

    def reset(self) -> None:
        if self._capture:
            queues.stop(self._capture)
        self._capture = None

    def pool(self) -> graphs.PoolHandle:
        return self._finished("pool").pool_handle

    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None:
        """Gives attention's calls new arguments, and lets one replay go past them."""
        capture = self._finished("update")
        if not capture.is_automatic:
            raise RuntimeError("update needs a graph captured with auto_dispatch_capture=True")
        stream = _own_stream("update", capture.stream.device)
        with StreamContext(stream):
            graphs.update_tasks(capture.tasks, cpu_update_input, id_of(stream))

    def _finished(self, method: str) -> graphs.Capture:
        if self._capture is None or queues.is_going_on(self._capture):
            raise RuntimeError(f"{method} needs a graph whose capture has ended successfully")
        return self._capture


@cache
def _own_stream(purpose: str, device: int) -> Stream:
    return Stream(device)


class graph:
    """A context that captures its block, by default on a stream of its own."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Any = None,
        stream: Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        self.npu_graph, self.pool, self.capture_error_mode = npu_graph, pool, capture_error_mode
        self.auto_dispatch_capture = auto_dispatch_capture
        self.capture_stream = (
            _own_stream("capture", devices.current()) if stream is None else stream
        )
        self._on_stream = StreamContext(self.capture_stream)

    def __enter__(self) -> None:
        queues.require_finished("torch.npu.graph", self.capture_stream.device_index)
        self.npu_graph.auto_dispatch_capture = self.auto_dispatch_capture
        self._on_stream.__enter__()
        try:
            self.npu_graph.capture_begin(self.pool, self.capture_error_mode)
        except BaseException:
            self._on_stream.__exit__()
            raise

    def __exit__(self, error_type: Any, *error: Any) -> None:
        try:
            if error_type is None:
                self.npu_graph.capture_end()
            else:  # Half a graph must not be replayed.
                self.npu_graph.reset()
        finally:
            self._on_stream.__exit__()


def graph_pool_handle() -> graphs.PoolHandle:
    return graphs.new_pool_handle()


def is_current_stream_capturing() -> bool:
    return queues.is_capturing(devices.current())


def graph_task_group_begin(stream: Stream) -> None:
    graphs.begin_group(id_of(stream))


def graph_task_group_end(stream: Stream) -> graphs.TaskGroup:
    return graphs.end_group(id_of(stream))


def graph_task_update_begin(stream: Stream, handle: graphs.TaskGroup) -> None:
    """The calls from here to the update's end do not run, but replace that group's."""
    graphs.begin_update(id_of(stream), handle)


def graph_task_update_end(stream: Stream) -> None:
    graphs.end_update(id_of(stream))


make_graphed_callables = _missing.function("torch.npu.make_graphed_callables")

__getattr__ = _missing.module_getattr(__name__)
