"""Keeps a signal's handler, which may raise as Ctrl-C's does, out of the device's Python.

An exception in the device's guard would abort the process. One in a kernel could leave autograd
turned off, or be turned into another error by JAX.
"""

import _thread
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import filterfalse
from types import CodeType, FrameType
from typing import Any


class _ThreadState(threading.local):
    is_in_guard = False


state = _ThreadState()
# `guard.py` adds its functions, since a signal may land before they have set `is_in_guard`.
GUARDS_CODE: set[CodeType] = set()
_postponed: deque[int] = deque()


def uninterrupted(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it, and handles afterwards the signals that came meanwhile."""
    try:
        return _running(kernel, args, kwargs)
    finally:
        if _postponed:
            send_postponed()


def _running(kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """While this is on the stack, signals are postponed."""
    return kernel(*args, **kwargs)


def send_postponed() -> None:
    main = threading.main_thread().ident
    for _ in range(len(_postponed)):  # Only these, since one may be postponed again.
        try:
            number = _postponed.popleft()
        except IndexError:  # Another thread has sent it.
            return
        signal.pthread_kill(main or 0, number)


def _send_postponed_soon() -> None:
    time.sleep(0.01)
    send_postponed()


class _Deferring:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        stack = list(filterfalse(_HANDLERS_CODE.__contains__, _stack(frame)))
        if _running.__code__ in stack:
            _postponed.append(number)
        elif state.is_in_guard or GUARDS_CODE.intersection(stack[:1]):
            _postponed.append(number)
            # No kernel may follow. `threading` takes locks, which the interrupted code may hold.
            _thread.start_new_thread(_send_postponed_soon, ())
        else:
            self.handler(number, frame)


def _stack(frame: FrameType | None) -> Iterator[CodeType]:
    while frame:
        yield frame.f_code
        frame = frame.f_back


# One signal's handler may interrupt another's.
_HANDLERS_CODE = _Deferring.__call__.__code__, _stack.__code__


def defer() -> None:
    """Wraps every handler, now and to come. The program goes on seeing its own."""
    set_handler, get_handler = signal.signal, signal.getsignal

    def own(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Deferring) else handler

    def set_deferring(signalnum: int, handler: Any) -> Any:
        return own(set_handler(signalnum, _Deferring(handler) if callable(handler) else handler))

    signal.signal = set_deferring
    signal.getsignal = lambda signalnum: own(get_handler(signalnum))
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                set_deferring(number, handler)
