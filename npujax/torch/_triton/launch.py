"""A kernel's launch is work of the current stream, on its tensors' own memory."""

import dataclasses
import inspect
import threading
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import GridExecutor, interpreter_builder

from npujax._ascend.common import card
from npujax.torch import _private
from npujax.torch._device import deferred, devices

_interpret, _patch_language = GridExecutor.__call__, interpreter._patch_lang
_interpreting = threading.Lock()  # The interpreter has one program's index for all threads.


def patch() -> None:
    GridExecutor.__call__ = _launch
    for kind in (interpreter.InterpretedFunction, Autotuner):
        _private.dynamo.break_graphs_at(kind.run)
    # Triton would do this at each launch and each call of a function, which takes milliseconds.
    interpreter._patch_lang = lambda function: _language_patched_once()
    # Those checks can only fail in Triton's debug mode, and triple the time of integer arithmetic.
    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)


@cache
def _language_patched_once() -> Any:
    """Gives a set of changes to undo, which is empty."""
    for function in (_launch, tl.sum.fn):  # Their modules see `tl` and `tl.core`.
        _patch_language(function)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # NumPy 2.4 needs `item`.
    return interpreter._LangPatchScope()


def _launch(executor: Any, *args: Any, **kwargs: Any) -> None:
    own = {name: value for name, value in kwargs.items() if name in executor.arg_names}
    arguments = inspect.getcallargs(executor.fn, *args, **own)
    # Now, since a graph's replay must not call the program's Python.
    executor.grid = tuple(executor.grid(arguments) if callable(executor.grid) else executor.grid)
    leaves, structure = _private.operators.tree_flatten(arguments)
    places = [i for i, v in enumerate(leaves) if isinstance(v, Tensor) and v.device.type == "npu"]
    tensors = [leaves[place] for place in places]
    for place in places:  # A step must not keep them alive.
        leaves[place] = None

    def run(hosts: list[Tensor]) -> None:
        card.forget_checks(hosts)  # Nothing says which of them a kernel writes.
        on_host = dict(zip(places, hosts, strict=True))
        filled = [on_host.get(place, leaf) for place, leaf in enumerate(leaves)]
        # Lanes that are masked off may divide by zero, or overflow.
        with _interpreting, np.errstate(all="ignore"):
            _interpret(executor, **structure.unflatten(filled))

    if tensors:
        devices.common(tensor.device for tensor in tensors)
        deferred.now_or_later(executor.fn.__name__, run, [], tensors)
    else:
        run([])
