"""The device's guard, which PyTorch's C++ asks for its type at places where any failure is fatal.

It does so in two steps: it looks up `type_`, and calls the result. In between, it lets Python
handle signals.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from npujax.torch import _private, _signals

_thread = threading.local()


def _look_up(guard: Any) -> Callable[[], Any]:
    # While C++ unwinds from an error, the pending exception would fail any call.
    try:
        ctypes.pythonapi.PyErr_Occurred()
    except BaseException as error:
        _thread.error = error
    _signals.state.is_in_guard = True
    return _device_type


def _device_type() -> Any:
    _signals.state.is_in_guard = False
    return _private.device.DEVICE_TYPE


_signals.GUARDS_CODE |= {_look_up.__code__, _device_type.__code__}


class DeviceGuard(_private.device.DeviceGuard):
    type_ = property(_look_up)


def take_error() -> BaseException | None:
    """The exception that the guard had to put aside, if there is one."""
    return vars(_thread).pop("error", None)
