"""The operators, in one folder for each family. `npujax` re-exports the public ones."""

import importlib
from pathlib import Path
from types import ModuleType


def in_each_family(name: str) -> list[ModuleType]:
    """The module with this name, from each family that has one."""
    paths = sorted(Path(__file__).parent.glob(f"*/*{name}.py"))
    return [importlib.import_module(f"{__name__}.{path.parent.name}.{path.stem}") for path in paths]
