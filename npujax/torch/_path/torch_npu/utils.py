"""`torch_npu.utils`."""

from .npu.utils import get_cann_version as get_cann_version
