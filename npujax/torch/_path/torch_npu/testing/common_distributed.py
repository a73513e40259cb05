import unittest
from typing import Any

from npujax.torch import _devices


def skipIfUnsupportMultiNPU(npu_number: int) -> Any:
    """Skips a test that needs more devices than there are."""
    reason = f"needs {npu_number} devices, and the stand-in has {_devices.COUNT}"
    return unittest.skipIf(npu_number > _devices.COUNT, reason)
