"""`torch_npu.utils.collect_env`."""

from npujax.torch import _missing

from ..npu.utils import get_cann_version as _version_or_empty


def get_cann_version() -> str:
    return _version_or_empty() or "not known"


__getattr__ = _missing.module_getattr(__name__)
