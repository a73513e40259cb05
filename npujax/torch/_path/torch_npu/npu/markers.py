"""`torch.npu.mstx`, whose marks and ranges show in the profiler's trace."""

import itertools
import threading
from typing import Any

from torch.profiler import record_function

_ids = itertools.count(1)
_open: dict[int, record_function] = {}
_thread = threading.local()


def _stack(domain: str) -> list[int]:
    return vars(_thread).setdefault(domain, [])


def _is_message(message: Any) -> bool:
    """A card goes on without a mark for anything else."""
    return isinstance(message, str) and message != ""


class mstx:
    @staticmethod
    def mark(message: str, stream: Any = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message))

    @staticmethod
    def range_start(message: str, stream: Any = None, domain: str = "default") -> int:
        if not _is_message(message):
            return 0
        range_id = next(_ids)
        _open[range_id] = record_function(message).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        if range_id in _open:
            _open.pop(range_id).__exit__(None, None, None)

    @staticmethod
    def range_push(message: str, stream: Any = None, domain: str = "default") -> int:
        """Returns the range's depth, from 0."""
        if not _is_message(message):
            return -1
        _stack(domain).append(mstx.range_start(message))
        return len(_stack(domain)) - 1

    @staticmethod
    def range_pop(domain: str = "default") -> int:
        """Returns the depth of the range that it ends, or -1 if none is open."""
        if not _stack(domain):
            return -1
        mstx.range_end(_stack(domain).pop())
        return len(_stack(domain))

    @staticmethod
    def mstx_range(message: str, stream: Any = None, domain: str = "default") -> Any:
        """A decorator."""
        return record_function(message) if _is_message(message) else lambda function: function

    @staticmethod
    def annotate(message: str = "", stream: Any = None, domain: str = "default") -> record_function:
        """A decorator or a context."""
        return record_function(message or "mstx")
