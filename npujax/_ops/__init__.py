"""The operators, in one folder for each family. `npujax` re-exports the public ones."""

import importlib
from pathlib import Path

from npujax._core.card import Operator


def stand_in_operators() -> dict[str, Operator]:
    """By name, the `OPERATORS` of every family's `stand_in.py`."""
    operators: dict[str, Operator] = {}
    for path in sorted(Path(__file__).parent.glob("*/stand_in.py")):
        module = importlib.import_module(f"{__name__}.{path.parent.name}.stand_in")
        operators |= {operator.name: operator for operator in module.OPERATORS}
    return operators
