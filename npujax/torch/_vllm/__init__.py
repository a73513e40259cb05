"""All that knows of vLLM. It is imported when vllm-ascend is, and not otherwise."""

import os
import sys

from npujax.torch import _settings
from npujax.torch._device import usage
from npujax.torch._report import events
from npujax.torch._vllm import kernels

# vLLM 0.23 was made for PyTorch 2.11. It cannot save or load what a later one has compiled.
_ENVIRONMENT = {"VLLM_USE_AOT_COMPILE": "0", "VLLM_DISABLE_COMPILE_CACHE": "1"}
_DEFAULT_SHARE = 1 / 8  # Of the host's memory, for each device.


def start() -> None:
    """Call it once `vllm_ascend.utils` has been imported."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    _limit_memory()
    kernels.register()
    # Its compiled library needs CANN. Left to find that out, it may do so under Dynamo, and fail.
    vars(sys.modules["vllm_ascend.utils"])["_CUSTOM_OP_ENABLED"] = False


def _limit_memory() -> None:
    """vLLM fills nine tenths of a device with its cache, and by default that would be the host."""
    settings = _settings.current
    if settings.memory is None:
        settings.memory = int(_DEFAULT_SHARE * usage.total())
        settings.pass_to_children()
        events.settled()
