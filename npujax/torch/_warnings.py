"""Tells the user of what runs here, and would fail or differ on a card."""

import warnings
from typing import Any

from npujax.torch import _callers, _settings
from npujax.torch._report import events

# Python forgets what it has shown whenever a library enters `catch_warnings`, as some do at each
# step. Each value is the list of filters whose `id` is in the key, and keeps that `id` taken.
_shown: dict[tuple[Any, ...], Any] = {}


class CardWarning(UserWarning):
    """The stand-in has run something that an Ascend card refuses, or computes otherwise.

    Its message ends with "(fails on a card)" or with "(differs on a card)".
    """

    __module__ = "npujax.torch"


def fails(message: str) -> None:
    """A card would raise an error here, and so does a strict stand-in."""
    events.warned("fails", message)
    text = f"{message} (fails on a card)"
    # Not by a filter, since many scripts begin by ignoring every warning.
    if _settings.current.strict:
        raise CardWarning(text)
    _show_once(text)


def differs(message: str) -> None:
    """A card would go on, with another result."""
    events.warned("differs", message)
    _show_once(f"{message} (differs on a card)")


def _show_once(text: str) -> None:
    """For each place that calls PyTorch."""
    place = _callers.outside_pytorch()
    file, line = place.f_code.co_filename, place.f_lineno
    key = file, line, text, id(warnings.filters), *warnings.filters
    if key not in _shown:
        warnings.warn_explicit(text, CardWarning, file, line, _callers.module_of(place))
        _shown[key] = warnings.filters
