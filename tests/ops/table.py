"""Every family's cases: `OPERATORS` for `npujax`, and `ASCEND` for `npujax.compat`."""

import importlib
from pathlib import Path

FAMILIES = [
    importlib.import_module(f"tests.ops.{path.parent.name}.cases")
    for path in sorted(Path(__file__).parent.glob("*/cases.py"))
]
OPERATORS = {case.f.__name__: case for family in FAMILIES for case in family.OPERATORS}
ASCEND = {case.f.__name__: case for family in FAMILIES for case in family.ASCEND}
NOT_OPERATORS = {"compat", "explain", "kernels", "optim", "products_saveable", "reference"}
