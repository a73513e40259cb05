"""The settings of a card's compiler."""

from typing import Any


class _Section:
    """It keeps whatever is set, and makes a section of any other name that is read."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Section())


class CompilerConfig(_Section):
    """Any setting is taken, as in `config.debug.graph_dump.type = "py"`, and none has an effect."""

    def __init__(self) -> None:
        self.mode = "max-autotune"
