"""The rows of every family's `stand_in_cases.py`. A family may leave out any of the tables."""

from tests.helpers import in_each_family

FAMILIES = in_each_family("ascend", "stand_in_cases")


def rows(table):
    return [row for family in FAMILIES for row in getattr(family, table, [])]


def named_rows(table):
    return {name: row for family in FAMILIES for name, row in getattr(family, table, {}).items()}


# An operator's call, the same in PyTorch, and the shapes of their arguments.
LIKE_PYTORCH = named_rows("LIKE_PYTORCH")
# From a length: an operator's name, and its arguments by position and by keyword.
PADDED = named_rows("PADDED")
# Part of a `RuntimeError`'s message, and a call that raises it.
REFUSED = rows("REFUSED")
# The same for a `NotImplementedError`.
OUT_OF_SCOPE = rows("OUT_OF_SCOPE")
