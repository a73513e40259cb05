"""Errors for the names that the stand-in lacks. Each also goes into the report."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from npujax.torch import _callers
from npujax.torch._report import events

# These look for optional names in every module or device, whatever the program does.
_PROBING = {"torch", "_pytest", *sys.stdlib_module_names}


def message(name: str) -> str:
    return f"the npujax stand-in has no {name}"


def no_attribute(owner: str, name: str, text: str | None = None) -> AttributeError:
    """A framework that asks `hasattr` skips its Ascend code in silence, so that is reported too."""
    caller = next(_callers.frames(), None)
    if caller and _callers.package_of(caller) not in _PROBING and not name.startswith("__"):
        events.missed(f"{owner}.{name}")
    return AttributeError(text or message(f"{owner}.{name}"), name=None)


def module_getattr(module_name: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has only some of its namesake's names."""

    def lacking(name: str) -> NoReturn:
        raise no_attribute(module_name, name)

    return lacking


def function(name: str, text: str | None = None) -> Callable[..., Any]:
    """Libraries import what they may never call, so this fails only when it is called."""

    def lacking(*args: Any, **kwargs: Any) -> NoReturn:
        events.missed(name)
        raise NotImplementedError(text or f"{message(name)}, though Ascend's torch_npu has")

    return lacking


class ModuleFinder:
    """The last of `sys.meta_path`, and so asked only for a module that no other has found."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if not name.startswith(("torch_npu.", "torchair.")):
            return
        # `from package import name` tries a module after the attribute, which has been reported.
        callers = [frame.f_code.co_name for frame in _callers.frames()]
        if "_handle_fromlist" not in callers[:5]:
            events.missed(name)
        # `importlib.util.find_spec` must go on answering None.
        if "find_spec" not in callers[:2]:
            raise ModuleNotFoundError(message(f"module {name}"), name=name)
