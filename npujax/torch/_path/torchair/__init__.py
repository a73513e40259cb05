"""Enough of `torchair` for MindSpeed's imports. The stand-in builds no graph for a card."""

from collections.abc import Callable
from typing import Any

from npujax.torch import _missing

from . import ge


def register_fx_node_ge_converter(aten_op: Any) -> Callable[[Any], Any]:
    """A decorator. The converter is never called."""
    return lambda converter: converter


__getattr__ = _missing.module_getattr(__name__)
