"""npujax's stand-in for `torch_npu`. `npujax.torch.install()` puts it on the import path."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from npujax.torch._bridge import call, missing, operators
from npujax.torch._device import backend

from . import npu
from .formats import Format, get_npu_format, npu_format_cast, npu_format_cast_

__version__ = torch.__version__.partition("+")[0] + "+npujax"

backend.register(npu)
operators.register()
globals().update({name: getattr(torch.ops.npu, name) for name in call.NAMES})
sys.modules.update(
    {
        name.replace("torch_npu", "torch"): module
        for name, module in sys.modules.copy().items()
        if name.startswith("torch_npu.npu.")
    }
)

_SUBMODULES = "contrib", "optim", "profiler", "testing", "utils"


def __getattr__(name: str) -> Callable[..., Any] | Any:
    """Libraries import operators that they may never call, so a missing one fails when called."""
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if not (name.startswith("npu_") and name in missing.upstream_names()):
        raise AttributeError(missing.message(name), name=None)

    def lacking(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(missing.message(name))

    return lacking
