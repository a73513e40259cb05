"""Keeps the exceptions of a backward pass from aborting the process.

Autograd's C++ asks the device's guard for its type at places where any failure is fatal.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from npujax.torch import _private

# Those whose handlers commonly raise: Ctrl-C, a scheduler's notices, and a time limit.
_SIGNALS = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM"
_SIGNAL_NUMBERS = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
_thread = threading.local()


class DeviceGuard(_private.DeviceGuard):
    def type_(self) -> Any:
        # While C++ unwinds from an error, the pending exception would fail any call.
        try:
            ctypes.pythonapi.PyErr_Occurred()
        except BaseException as error:
            _thread.error = error
        return _private.DEVICE_TYPE


class Engine:
    """Autograd's engine on the calling thread: it would have no thread for `npu:1`."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with _signals_kept_from_the_guard(), torch.autograd.set_multithreading_enabled(False):
                return self.engine.run_backward(*args, **kwargs)
        except SystemError:  # An error with no exception: the guard has it.
            if not hasattr(_thread, "error"):
                raise
        raise vars(_thread).pop("error")


@contextmanager
def _signals_kept_from_the_guard() -> Iterator[None]:
    """A signal that lands in the guard is handled when the backward pass ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    found = {number: signal.getsignal(number) for number in _SIGNAL_NUMBERS}
    handlers = {number: handler for number, handler in found.items() if callable(handler)}
    postponed: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if frame and frame.f_code in unsafe:
            postponed.append(number)
        else:
            handlers[number](number, frame)

    # Where the engine's is the innermost frame, the signal is seen by C++ that looks up the guard.
    unsafe = [f.__code__ for f in (DeviceGuard.type_, Engine.run_backward, handle)]
    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in postponed:
            signal.raise_signal(number)
