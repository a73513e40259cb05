"""A script's command line: its arguments, its errors, and what it may print."""

import argparse
import math
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def number(kind: type, is_allowed: Callable[[Any], bool], rule: str) -> Callable[[str], Any]:
    """A `type=` for argparse."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not is_allowed(value):
            raise argparse.ArgumentTypeError(f"must be {rule}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it when the text is no number.
    return parse


COUNT = number(int, lambda value: value >= 1, "at least 1")
POSITIVE = number(float, lambda value: 0 < value < math.inf, "positive")
SEED = number(int, lambda value: 0 <= value < 2**32, f"from 0 to {2**32 - 1}")


def printable(text: str) -> str:
    """Without the control characters by which a model could command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr)


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """For a library that fails on bad input with errors of any kind. They become `ValueError`s."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"{subject}: {cause}") from error


@contextmanager
def plain_exits() -> Iterator[None]:
    """Bad input ends the script with one line, and Ctrl-C with none."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(printable(f"error: {cause}"))
    except ValueError as error:
        sys.exit(printable(f"error: {error}"))


@contextmanager
def held_back(*signals: signal.Signals) -> Iterator[list[int]]:
    """These signals only join the list, so that the script can stop where nothing is half done."""
    received: list[int] = []
    earlier = [signal.signal(kind, lambda kind, _: received.append(kind)) for kind in signals]
    try:
        yield received
    finally:
        for kind, handler in zip(signals, earlier, strict=True):
            signal.signal(kind, handler)
