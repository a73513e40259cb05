"""npujax's stand-in for `torch_npu`. `npujax.torch.install()` puts it on the import path."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from npujax.torch import _backend, _operators

from . import npu

__version__ = torch.__version__.partition("+")[0] + "+npujax"

_backend.register(npu)
sys.modules["torch.npu.amp"] = npu.amp
globals().update({name: getattr(torch.ops.npu, name) for name in _operators.NAMES})


def __getattr__(name: str) -> Callable[..., Any]:
    """Libraries import operators that they may never call, so a missing one fails when called."""
    if not name.startswith("npu_"):
        raise AttributeError(_operators.lacking(name))

    def lacking(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(_operators.lacking(name))

    return lacking
