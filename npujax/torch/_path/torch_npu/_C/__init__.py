"""The few names of Ascend's compiled module that frameworks reach for."""

from npujax.torch import _missing, _private
from npujax.torch._device import graphs, memory

from . import _distributed_c10d

_storage_Use_Count = _private.memory.storage_use_count
_weak_ref_tensor = memory.weak_reference
_NPUTaskGroupHandle = graphs.TaskGroup

__getattr__ = _missing.module_getattr(__name__)
