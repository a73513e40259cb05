"""The operators, in one folder for each family. `npujax` re-exports the public ones."""

import importlib
import pkgutil

from npujax._core.calls import Call, Size


def example_calls(size: Size) -> dict[str, Call]:
    """The table of example calls, by name: the rows of every family's `calls.py`."""
    table: dict[str, Call] = {}
    for family in pkgutil.iter_modules(__path__):
        rows = importlib.import_module(f"{__name__}.{family.name}.calls").calls(size)
        table |= {call.name: call for call in rows}
    return table
