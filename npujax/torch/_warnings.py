"""Tells the user of what runs here and would fail on a card."""

import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

_STRICT = "_NPUJAX_STRICT"  # In the environment, so that child processes are strict too.
# Python forgets what it has shown whenever a library enters `catch_warnings`, as some do at each
# step. Each value is the list of filters whose `id` is in the key, and keeps that `id` taken.
_shown: dict[tuple[Any, ...], Any] = {}


class CardWarning(UserWarning):
    """The stand-in has run something that an Ascend card refuses, or computes otherwise."""

    __module__ = "npujax.torch"


def make_strict() -> None:
    os.environ[_STRICT] = "1"


def warn(message: str) -> None:
    """Once for each place in the user's code."""
    # Not by a filter, since many scripts begin by ignoring every warning.
    if _STRICT in os.environ:
        raise CardWarning(message)
    frames = list(callers())
    place = next((frame for frame in frames if not _is_pytorchs(frame)), frames[-1])
    file, line = place.f_code.co_filename, place.f_lineno
    key = file, line, message, id(warnings.filters), *warnings.filters
    if key not in _shown:
        warnings.warn_explicit(message, CardWarning, file, line, module_of(place))
        _shown[key] = warnings.filters


def callers() -> Iterator[FrameType]:
    """The frames outside the stand-in, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if module_of(frame).partition(".")[0] not in ("npujax", "torch_npu", "contextlib"):
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_pytorchs(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")  # By `torch.compile`.
    return is_generated or module_of(frame).partition(".")[0] == "torch"
