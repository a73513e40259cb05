"""Of `torch_npu.contrib`, the stand-in has `transfer_to_npu` alone."""

from npujax.torch import _missing

__getattr__ = _missing.module_getattr(__name__)
