"""Every family's cases: `OPERATORS` for `npujax`, and `ASCEND` and `WORKED` for `npujax.compat`."""

from tests.helpers import in_each_family

OPERATORS = {
    case.f.__name__: case for family in in_each_family("ops", "cases") for case in family.OPERATORS
}
# One operator for each gradient rule.
RULES = [name for name, case in OPERATORS.items() if case.same_rule_as is None]
ASCEND = {
    case.f.__name__: case for family in in_each_family("ascend", "cases") for case in family.ASCEND
}
WORKED = [row for family in in_each_family("ascend", "worked") for row in family.WORKED]
NOT_OPERATORS = {"compat", "explain", "kernels", "optim", "products_saveable", "reference"}
NOT_OPERATORS |= {"QuantizedWeight", "quantize_weight"}  # They make an argument of the products.
