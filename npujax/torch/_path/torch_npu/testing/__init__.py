"""What Ascend's operator tests import."""

from .common_distributed import skipIfUnsupportMultiNPU
from .common_utils import SupportedDevices, create_common_tensor
from .testcase import TestCase, run_tests

__all__ = [
    "SupportedDevices",
    "TestCase",
    "create_common_tensor",
    "run_tests",
    "skipIfUnsupportMultiNPU",
]
