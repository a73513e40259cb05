"""`torch.npu.utils`: which card and which software the stand-in plays."""

import math

import torch

_ASCEND_910B1 = 220  # The first chip with bfloat16 and infinities, as the CPU's arithmetic has.


def get_soc_version() -> int:
    return _ASCEND_910B1


def get_cann_version(module: str = "CANN") -> str:
    """Empty, as where the version cannot be found: there is no CANN."""
    return ""


def is_support_inf_nan() -> bool:
    return True


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    return not math.isfinite(grad.float().sum() if isinstance(grad, torch.Tensor) else grad)
