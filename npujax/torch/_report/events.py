"""What the rest of the stand-in tells the report. `writer.py` reads these keys."""

import linecache
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from npujax.torch import _callers, _settings
from npujax.torch._report import tally


def settled() -> None:
    """The settings are what they now are."""
    settings = _settings.current
    tally.keep_largest(("settings", settings.chip, settings.memory), time.time_ns())


def joined_as(rank: int) -> None:
    tally.keep_largest(("rank",), rank)


def called(operator: str, dtypes: Iterable[Any], is_backward: bool = False) -> None:
    if tally.is_kept():
        names = tuple(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(dtypes))
        tally.count(("backward" if is_backward else "call", operator, names))


def warned(kind: str, message: str) -> None:
    if tally.is_kept():
        tally.count(("warning", kind, message, *_place()))


def missed(name: str) -> None:
    if tally.is_kept():
        tally.count(("missing", name, *_place()))


def allocated(device: int, total: int) -> None:
    if tally.is_kept():
        tally.keep_largest(("memory", device), total)


def raised(error: RuntimeError, operator: str) -> None:
    """The program may catch it and go on another way, which a user would want to know."""
    if hasattr(error, "is_reported"):
        return
    error.is_reported = True  # type: ignore[attr-defined]
    if isinstance(error, NotImplementedError):
        missed(f"{operator}: {error}")
    else:
        warned("fails", f"{operator}: {error}")


@contextmanager
def errors_of(operator: str, kind: type[RuntimeError] = RuntimeError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raised(error, operator)
        raise


def _place() -> tuple[str, int, str, str | None]:
    """The user's file, line and code, and the library's file and line if it came through one."""
    own, direct = _callers.in_users_code(), _callers.outside_pytorch()
    file, line = own.f_code.co_filename, own.f_lineno
    library = None if direct is own else f"{direct.f_code.co_filename}:{direct.f_lineno}"
    return file, line, linecache.getline(file, line).strip(), library
