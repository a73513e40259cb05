"""Runs the stand-in's support for a library when that library is imported, and not before."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# It is given what runs the module's own code, and must call that once.
Wrapper = Callable[[Callable[[], None]], None]

_wrappers: dict[str, Wrapper] = {}


def around_import(module_name: str, wrapper: Wrapper) -> None:
    """If the module has been imported already, the wrapper runs now."""
    if module_name in sys.modules:
        wrapper(lambda: None)
        return
    if not _wrappers:
        sys.meta_path.insert(0, _Finder)
    _wrappers[module_name] = wrapper


def after_import(module_name: str, then: Callable[[ModuleType], None]) -> None:
    """`then` is given the module."""

    def wrapper(run_import: Callable[[], None]) -> None:
        run_import()
        then(sys.modules[module_name])

    around_import(module_name, wrapper)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _wrappers:
            return None
        later = sys.meta_path[sys.meta_path.index(_Finder) + 1 :]
        later_finders = [finder for finder in later if hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, _wrappers[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, wrapper: Wrapper) -> None:
        self._loader, self._wrapper = loader, wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._wrapper(lambda: self._loader.exec_module(module))
