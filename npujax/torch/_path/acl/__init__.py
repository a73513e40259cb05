"""CANN's runtime for Python. The stand-in has only what frameworks import and need not call."""

from npujax.torch import _missing

from . import rt

__getattr__ = _missing.module_getattr(__name__)
