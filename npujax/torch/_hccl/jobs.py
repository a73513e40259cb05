"""Communication that goes on in a thread of its own, and the `Work` by which a program waits."""

import atexit
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from npujax.torch import _private
from npujax.torch._hccl.transport import DisagreementError
from npujax.torch._report import events

_of_works: weakref.WeakKeyDictionary[Any, "Job"] = weakref.WeakKeyDictionary()
_newest = threading.local()  # It keeps a `Work` alive on its way through C++ to the program.
_jobs: weakref.WeakSet["Job"] = weakref.WeakSet()


class Job:
    """It holds no tensor, since their storages hold it."""

    def __init__(self) -> None:
        self.source: int | None = None
        self.is_over = threading.Event()
        self._error: Exception | None = None
        self._is_raised = False

    def start(
        self, task: Callable[[], int | None], results: list[Any], *, is_awaited_at_exit: bool
    ) -> Any:
        """Returns a `Work`, whose future gives `results`. A `task` may return a source."""
        ended: Any = torch.futures.Future()
        # Only an error in a callback makes a future fail in the eyes of C++.
        work = _newest.work = _private.collectives.work_from(
            ended.then(lambda ended: ended.value())
        )
        _of_works[work] = self
        arguments = task, ended, results, torch.is_inference_mode_enabled()
        self.thread = threading.Thread(target=self._run, args=arguments)
        self.thread.daemon = not is_awaited_at_exit
        _jobs.add(self)
        self.thread.start()
        return work

    def _run(self, task: Callable[[], Any], ended: Any, results: Any, is_inference: bool) -> None:
        try:
            with torch.inference_mode(is_inference), torch.no_grad():
                self.source = task()
        except Exception as error:  # It is raised in the thread that waits.
            self._error = error
        self.is_over.set()  # First, since the future's callbacks may use the tensors.
        if self._error:
            ended.set_exception(self._error)
        else:
            ended.set_result(results)

    def wait(self, timeout: timedelta | None = None) -> None:
        _newest.work = None
        if not self.is_over.wait(timeout.total_seconds() if timeout else None):
            raise RuntimeError(f"Timed out waiting {timeout} for another rank")
        if self._error:
            self._is_raised = True
            with events.errors_of("hccl", DisagreementError):
                raise self._error

    def wait_before_use(self) -> None:
        """Of one of its tensors. Its error is raised unless the program has seen it already."""
        if not self._is_raised:
            self.wait()


def register() -> None:
    _private.collectives.let_python_finish_works(_of_works.get)
    atexit.register(_join_finished)


def _join_finished() -> None:
    """A thread that Python stops while it is in PyTorch's C++ would abort the process."""
    for job in list(_jobs):
        if job.is_over.is_set():
            job.thread.join()
