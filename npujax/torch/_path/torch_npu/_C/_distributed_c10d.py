"""`torch_npu._C._distributed_c10d`."""

from npujax.torch import _missing
from npujax.torch._hccl.groups import ProcessGroupHCCL

__all__ = ["ProcessGroupHCCL"]

__getattr__ = _missing.module_getattr(__name__)
