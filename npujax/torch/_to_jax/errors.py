"""Errors that give the line of the module at which tracing stopped."""

import linecache
import traceback
from collections.abc import Iterable
from types import FrameType

from npujax.torch import _callers

_LIBRARIES = "torch", "torch_npu", "npujax", "jax", "sympy", "contextlib", "functools"

NEEDS_A_VALUE = (
    "the module needs the value of a tensor in Python, as `if tensor:`, `int(tensor)` and"
    " `.numpy()` do, and a traced tensor has none. Compute both sides and choose with torch.where,"
    " keep a number as `.item()`, or pass it as a Python constant"
)
NEEDS_A_SHAPE = (
    "the shape of a result depends on the values in a tensor, as in `x[mask]`, `nonzero` and"
    " `unique`, and JAX needs fixed shapes. Keep the whole array and choose with torch.where, or"
    " give the size, as in torch.nonzero_static or `x[start : start + 4]`"
)


class RefusalError(Exception):
    """Carries an error out of the module's code, which then gets the line. See `located`."""

    def __init__(self, message: str, kind: type[Exception] = RuntimeError) -> None:
        super().__init__(message)
        self.kind = kind


def located(message: str, kind: type[Exception], error: BaseException) -> Exception:
    """An error of that kind, at the line where `error` was raised."""
    inward = list(traceback.walk_tb(error.__traceback__))
    return kind(message + _line([*reversed(inward), *traceback.walk_stack(None)]))


def current_line() -> str:
    """What ends a message."""
    return _line(traceback.walk_stack(None))


def _line(outward: Iterable[tuple[FrameType, int]]) -> str:
    for frame, number in outward:
        file = frame.f_code.co_filename
        if _callers.package_of(frame) not in _LIBRARIES and not file.startswith("<eval_with_key>"):
            source = linecache.getline(file, number, frame.f_globals).strip()
            return f'\n  File "{file}", line {number}, in {frame.f_code.co_name}\n    {source}'
    return ""
