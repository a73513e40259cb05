"""The types with which converters for `torchair` are annotated."""

from npujax.torch import _missing


class Tensor: ...


class TensorSpec: ...


class DataType: ...


__getattr__ = _missing.module_getattr(__name__)
