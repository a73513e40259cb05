"""The options of `torch.npu`. All but determinism tune a card's speed, and here are only kept."""

from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npujax.torch import _settings
from npujax.torch._device import devices

# A card may use HF32 and need not, so the stand-in keeps float32 whatever these say.
config = SimpleNamespace(allow_internal_format=False)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
conv = aclnn = SimpleNamespace(allow_hf32=True)

_kept = SimpleNamespace(
    jit_compile=False, format_nd=True, compatible=False, sync_debug_mode=0, task_queue=1
)
# The counts of cores that have been set, by a device's index or by a stream.
_core_limits: dict[int | torch.Stream, dict[str, int]] = {}
_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2, 0: 0, 1: 1, 2: 2}


class CubeMathType(IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = USE_FP32_ADD = 4


def set_option(option: dict[str, str]) -> None: ...


def set_aoe(dump_path: str) -> None: ...


def set_op_timeout_ms(timeout: int) -> None: ...


def set_compile_mode(jit_compile: bool = False) -> None:
    _kept.jit_compile = jit_compile


def is_jit_compile_false() -> bool:
    return not _kept.jit_compile


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _kept.format_nd = bool(is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _kept.format_nd


def use_compatible_impl(is_enable: bool) -> None:
    _kept.compatible = bool(is_enable)


def are_compatible_impl_enabled() -> bool:
    return _kept.compatible


def set_sync_debug_mode(debug_mode: int | str) -> None:
    if debug_mode not in _SYNC_DEBUG_MODES:
        raise RuntimeError(f"debug_mode must be default, warn or error, got {debug_mode!r}")
    _kept.sync_debug_mode = _SYNC_DEBUG_MODES[debug_mode]


def get_sync_debug_mode() -> int:
    return _kept.sync_debug_mode


def set_task_queue_enable(mode: int | str) -> None:
    if int(mode) not in (0, 1, 2):
        raise RuntimeError(f"mode must be 0, 1 or 2, got {mode!r}")
    _kept.task_queue = int(mode)


def get_task_queue_enable() -> int:
    return _kept.task_queue


def _limit_cores(owner: int | torch.Stream, cube_num: int, vector_num: int) -> None:
    asked = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    limits = _core_limits.setdefault(owner, {})
    limits.update({name: count for name, count in asked.items() if count != -1})


def set_device_limit(device: int, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit_cores(devices.index_of(device), cube_num, vector_num)


def get_device_limit(device: int) -> dict[str, int]:
    chip = _settings.chip()
    all_cores = {"cube_core_num": chip.cube_cores, "vector_core_num": chip.vector_cores}
    return all_cores | _core_limits.get(devices.index_of(device), {})


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    _limit_cores(stream, cube_num, vector_num)


def get_stream_limit(stream: torch.Stream) -> dict[str, int]:
    return get_device_limit(stream.device_index) | _core_limits.get(stream, {})


def reset_stream_limit(stream: torch.Stream) -> None:
    _core_limits.pop(stream, None)


def set_deterministic_level(level: int) -> None:
    torch.use_deterministic_algorithms(level > 0)


class _SwitchDeterminism(torch.autograd.Function):
    """The backward pass meets the switches in the other order, and so undoes each."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, is_on: bool) -> Tensor:
        ctx.is_on = is_on
        torch.use_deterministic_algorithms(is_on)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        torch.use_deterministic_algorithms(not ctx.is_on)
        return grad, None


def enable_deterministic_with_backward(tensor: Tensor) -> Tensor:
    return _SwitchDeterminism.apply(tensor, True)


def disable_deterministic_with_backward(tensor: Tensor) -> Tensor:
    return _SwitchDeterminism.apply(tensor, False)
