"""Of `torch_npu.contrib`, the stand-in has `transfer_to_npu` alone."""

from typing import Any


def __getattr__(name: str) -> Any:
    raise AttributeError(f"the npujax stand-in has no torch_npu.contrib.{name}")
