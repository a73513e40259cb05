"""`torch_npu.utils`."""

from npujax.torch import _missing

from ..npu.utils import get_cann_version
from . import collect_env

__getattr__ = _missing.module_getattr(__name__)
