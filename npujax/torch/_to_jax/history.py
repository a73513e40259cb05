"""The module's last few calls, in which `idioms.py` looks for an operator that is spelt out."""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax.torch._private import tracing
from npujax.torch._to_jax.tape import Tape

_MOST_CALLS = 32  # Each keeps its tensors alive.
_SPELLINGS = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], "mul"),
    **dict.fromkeys(["add", "__add__", "__radd__"], "add"),
    **dict.fromkeys(["pow", "__pow__"], "pow"),
    **dict.fromkeys(["neg", "__neg__"], "neg"),
    **dict.fromkeys(["to", "float", "type_as"], "cast"),
    **dict.fromkeys(["reshape", "view", "flatten"], "reshape"),
    **{name: name for name in ("mean", "rsqrt", "silu", "cat", "expand", "__getitem__")},
}
_HOOKS = "register_hook", "retain_grad", "grad_fn"


class PlainAutogradError(Exception):
    """The module needs PyTorch's autograd of each call, and is traced again with no kernel."""


class Call(NamedTuple):
    """`args` has the values of the keyword arguments too, after the others."""

    result: Tensor
    name: str
    args: tuple[Any, ...]
    keywords: tuple[str, ...]


def name_of(f: Any) -> str:
    """One for all the spellings of a function. A property's getter has the property's."""
    name = getattr(f, "__name__", "")
    if name == "__get__":
        return getattr(f.__self__, "__name__", "")
    return _SPELLINGS.get(name, name)


class History:
    """It holds a call only while that may be replaced, with the same result and gradients.

    So it forgets all at a write, a hook, and the edge of a checkpoint or of `no_grad`.
    """

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._calls: OrderedDict[int, Call] = OrderedDict()
        self._circumstances: Any = None

    def before(self, name: str, args: Any) -> None:
        if name in _HOOKS and getattr(args[0], "is_bypassed", False):
            raise PlainAutogradError
        is_in_place = name == "__set__" or (name.endswith("_") and not name.endswith("__"))
        if name in _HOOKS or is_in_place:
            self.clear()

    def add(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_new = isinstance(result, Tensor) and not any(result is arg for arg in args)
        if is_new and name in _SPELLINGS.values():
            self._forget_if_changed()
            self._calls[id(result)] = Call(result, name, (*args, *kwargs.values()), tuple(kwargs))
            if len(self._calls) > _MOST_CALLS:
                self._calls.popitem(last=False)

    def call_of(self, result: Any, name: str) -> Call | None:
        """The call of that name which gave `result`."""
        self._forget_if_changed()
        call = self._calls.get(id(result))
        return call if call and call.name == name else None

    def bypass(self, *calls: Call | None) -> None:
        """No gradient will pass through their results, so a later hook there would be lost."""
        for call in filter(None, calls):
            call.result.is_bypassed = True  # type: ignore[attr-defined]

    def clear(self) -> None:
        self._calls.clear()

    def _forget_if_changed(self) -> None:
        now = self._tape.write_count, torch.is_grad_enabled(), tracing.saved_tensor_hooks()
        if now != self._circumstances:
            self.clear()
        self._circumstances = now
