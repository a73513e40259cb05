import unittest
from typing import Any

from npujax.torch._device import devices


def skipIfUnsupportMultiNPU(npu_number: int) -> Any:
    """Skips a test that needs more devices than there are."""
    reason = f"needs {npu_number} devices, and the stand-in has {devices.count()}"
    return unittest.skipIf(npu_number > devices.count(), reason)
