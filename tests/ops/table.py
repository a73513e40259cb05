"""Every family's cases: `OPERATORS` for `npujax`, and `ASCEND` for `npujax.compat`."""

from tests.ops.adam import cases as adam
from tests.ops.linear import cases as linear
from tests.ops.mhc import cases as mhc
from tests.ops.renorm import cases as renorm
from tests.ops.sinkhorn import cases as sinkhorn

FAMILIES = adam, linear, mhc, renorm, sinkhorn
OPERATORS = {case.f.__name__: case for family in FAMILIES for case in family.OPERATORS}
ASCEND = {case.f.__name__: case for family in FAMILIES for case in family.ASCEND}
