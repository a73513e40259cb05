"""Runs a backward pass on the calling thread, and raises its errors."""

from typing import Any

import torch

from npujax.torch import _signals
from npujax.torch._device import guard


class Engine:
    """Autograd's engine on the calling thread: it would have no thread for `npu:1`."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self.engine.run_backward(*args, **kwargs)
        except SystemError:  # An error with no exception: the guard may have it.
            error = guard.take_error()
            if error is None:
                raise
        finally:
            _signals.send_postponed()
        raise error
