"""`torch_npu.profiler`, over `torch.profiler`. The device's work is the CPU's, and is timed so."""

from enum import Enum
from typing import Any

from torch.profiler import ProfilerAction
from torch.profiler import schedule as pytorchs_schedule

from npujax.torch import _missing

from . import dynamic_profile, profiler
from .profiler import profile, tensorboard_trace_handler

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
# These choose among a card's counters and file formats, and have no effect.
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = Enum("ExportType", "Db Text")
HostSystem = Enum("HostSystem", "CPU MEM DISK NETWORK OSRT NUMA")
AiCMetrics = Enum(
    "AiCMetrics",
    "PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB ResourceConflictRatio L2Cache"
    " MemoryAccess AiCoreNone",
)


class _ExperimentalConfig:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[ExportType]:
    return set(ExportType)


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Any:
    return pytorchs_schedule(
        wait=wait,
        warmup=warmup,
        active=active,
        repeat=repeat,
        skip_first=skip_first,
        skip_first_wait=skip_first_wait,
    )


__getattr__ = _missing.module_getattr(__name__)
