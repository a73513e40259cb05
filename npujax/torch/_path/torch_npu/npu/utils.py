"""`torch.npu.utils`: which card and which software the stand-in plays."""

import math
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from npujax.torch import _missing, _settings, _warnings
from npujax.torch._device import devices, usage

_CANNS_MODULES = "CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL"


class _DeviceProperties(NamedTuple):
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int

    def __getattr__(self, name: str) -> NoReturn:
        raise _missing.no_attribute("torch.npu.get_device_properties()", name)


def get_device_name(device_name: Any = None, *, device: Any = None) -> str:
    return get_device_properties(device if device_name is None else device_name).name


def get_device_properties(device_name: Any = None) -> _DeviceProperties:
    devices.index_of(device_name)
    chip = _settings.chip()
    cores = chip.cube_cores, chip.vector_cores, chip.vector_cores
    return _DeviceProperties(chip.device_name, usage.total(), *cores)


def get_device_capability(device: Any = None) -> tuple[int, int] | None:
    """As on a card, it is what `TORCH_NPU_DEVICE_CAPABILITY` says, such as 8.0, or else None."""
    setting = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")
    if found := re.fullmatch(r"(\d+)\.(\d+)", setting):
        return int(found[1]), int(found[2])
    _warnings.differs(
        "get_device_capability gives None, on which PyTorch's broadcast and other code for CUDA"
        " fail. Set TORCH_NPU_DEVICE_CAPABILITY to two numbers, such as 8.0, here and on a card"
    )
    return None


def get_soc_version() -> int:
    return _settings.chip().soc_version


def get_cann_version(module: str = "CANN") -> str:
    """That of `ASCEND_HOME_PATH`, which is the stand-in's own unless the user has installed one."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if module in _CANNS_MODULES and home:
        for file in Path(home).rglob("ascend_*_install.info"):
            if found := re.search(r"version.*=(.*)", file.read_text()):
                return found[1].strip()
    return ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    return _ordered(get_cann_version(module)) >= _ordered(version)


def _ordered(version: str) -> list[float]:
    """8.1.RC1 comes before 8.1.0."""
    parts = re.findall(r"(RC)?(\d+)", version.upper())
    return [-1 / int(number) if candidate else int(number) for candidate, number in parts]


def is_support_inf_nan() -> bool:
    return True


def npu_check_overflow(grad: float | torch.Tensor) -> bool:
    return not math.isfinite(grad.float().sum() if isinstance(grad, torch.Tensor) else grad)


def get_npu_overflow_flag() -> NoReturn:
    """As on every chip that the stand-in plays."""
    raise RuntimeError("a chip with infinities has no overflow flag; use npu_check_overflow")


def clear_npu_overflow_flag() -> None:
    warnings.warn("a chip with infinities has no overflow flag to clear", stacklevel=2)


def current_blas_handle() -> None:
    warnings.warn("an NPU has no BLAS handle", stacklevel=2)


__getattr__ = _missing.module_getattr(__name__)
