"""Profiling that a monitor outside the process turns on. Here nothing ever does."""

from npujax.torch import _missing


def step() -> None:
    """With no profile going on, a step has no effect."""


__getattr__ = _missing.module_getattr(__name__)
