"""Every family's cases: `OPERATORS` for `npujax`, and `ASCEND` and `WORKED` for `npujax.compat`."""

import importlib
from pathlib import Path


def _in_each_family(name):
    paths = sorted(Path(__file__).parent.parent.glob(f"*/*/*{name}.py"))
    return [
        importlib.import_module(".".join(path.with_suffix("").parts[-4:]))
        for path in paths
        if "stand_in" not in path.name
    ]


FAMILIES = _in_each_family("cases")
OPERATORS = {case.f.__name__: case for family in FAMILIES for case in family.OPERATORS}
# One operator for each gradient rule.
RULES = [name for name, case in OPERATORS.items() if case.same_rule_as is None]
ASCEND = {case.f.__name__: case for family in FAMILIES for case in family.ASCEND}
WORKED = [row for family in _in_each_family("worked") for row in family.WORKED]
NOT_OPERATORS = {"compat", "explain", "kernels", "optim", "products_saveable", "reference"}
