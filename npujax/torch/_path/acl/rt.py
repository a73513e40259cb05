"""`acl.rt`."""

from npujax.torch import _missing

memcpy = _missing.function("acl.rt.memcpy", _missing.message("acl.rt.memcpy"))

__getattr__ = _missing.module_getattr(__name__)
