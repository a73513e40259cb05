"""Ascend's names for the operators of `_ops`. `npujax.compat` and the stand-in offer them."""

import importlib
import pkgutil

from npujax._ascend.common.description import Operator


def stand_in_operators() -> dict[str, Operator]:
    """By name, those that any module here lists in `OPERATORS`."""
    operators: list[Operator] = []
    for found in pkgutil.walk_packages(__path__, f"{__name__}."):
        operators += getattr(importlib.import_module(found.name), "OPERATORS", [])
    return {operator.name: operator for operator in operators}
