"""`transfer_to_npu` replaces functions that PyTorch knows by their identity."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

DeviceContext = _device.DeviceContext


def replace_available_device_type(replacement: Callable[[], str | None]) -> None:
    """PyTorch's takes the first type that is available, and CUDA now says that it is."""
    name = "_get_available_device_type"
    for module_name, module in sys.modules.copy().items():  # Several have imported it by name.
        if module_name.startswith("torch.") and name in getattr(module, "__dict__", ()):
            setattr(module, name, replacement)


def show_tensor_methods_to_dynamo() -> None:
    """If it has been imported already, it has a list of them from then."""
    if variables := sys.modules.get("torch._dynamo.variables.tensor"):
        variables.all_tensor_attrs.update(vars(Tensor))


def factory_names() -> list[str]:
    """Call it before replacing any: a default device goes on to use the set that this caches."""
    return [f.__name__ for f in _device._device_constructors()]


def script_as(replacement: Any, original: Any) -> None:
    """Makes `torch.jit.script` take a function for the built-in one that it replaces."""
    if name := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, name)
