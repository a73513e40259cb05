"""Autograd. Its engine has no thread for `npu:1`, and `torch.library` cannot serve `torch.func`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

_C: Any = torch._C

SingleLevelFunction: Any = _SingleLevelFunction
allowing_single_level_functions = torch._functorch.utils.enable_single_level_autograd_function
below_autograd = _C._AutoDispatchBelowAutograd


def wrap_engine(wrap: Callable[[Any], Any]) -> None:
    variable = torch.autograd.Variable
    variable._execution_engine = wrap(variable._execution_engine)
