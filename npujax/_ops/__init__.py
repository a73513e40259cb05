"""The operators, in one folder for each family. `npujax` re-exports the public ones."""

import importlib
from pathlib import Path
from types import ModuleType

from npujax._core.card import Operator


def in_each_family(name: str) -> list[ModuleType]:
    """The module with this name, from each family that has one."""
    paths = sorted(Path(__file__).parent.glob(f"*/{name}.py"))
    return [importlib.import_module(f"{__name__}.{path.parent.name}.{name}") for path in paths]


def stand_in_operators() -> dict[str, Operator]:
    """By name, the `OPERATORS` of every family's `stand_in.py`."""
    modules = in_each_family("stand_in")
    return {operator.name: operator for module in modules for operator in module.OPERATORS}
