"""This process's numbers, each under a key, kept up to date in a file for each report.

A line holds a number of fixed width, which is overwritten in place, and then its key as JSON.
"""

import json
import os
import tempfile
import threading
from contextlib import suppress

from npujax.torch import _settings

Key = tuple[str | int | tuple[str, ...] | None, ...]


class _File:
    def __init__(self, folder: str) -> None:
        self.descriptor, _ = tempfile.mkstemp(dir=folder)
        self.size = 0
        self.offsets: dict[Key, int] = {}
        self.numbers: dict[Key, int] = {}
        if os.environ.get("RANK", "").isdecimal():
            self.put(("rank",), int(os.environ["RANK"]))

    def put(self, key: Key, number: int) -> None:
        self.numbers[key] = number
        text = f"{number:20} "
        if key not in self.offsets:
            text += json.dumps(key) + "\n"
            os.pwrite(self.descriptor, text.encode(), self.size)
            self.offsets[key], self.size = self.size, self.size + len(text)
        else:
            os.pwrite(self.descriptor, text.encode(), self.offsets[key])


_files: dict[str, _File] = {}  # By their folders.
_lock = threading.RLock()


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _files.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


def is_kept() -> bool:
    return bool(_settings.current.reports)


def count(key: Key) -> None:
    with _lock:
        for file in _open_files():
            file.put(key, file.numbers.get(key, 0) + 1)


def keep_largest(key: Key, number: int) -> None:
    with _lock:
        for file in _open_files():
            if number > file.numbers.get(key, -1):
                file.put(key, number)


def _open_files() -> list[_File]:
    for folder, *_ in _settings.current.reports:
        if folder not in _files:
            with suppress(FileNotFoundError):  # This process has outlived the report.
                _files[folder] = _File(folder)
    return list(_files.values())
