"""`torch_npu.profiler`, over `torch.profiler`. The device's work is the CPU's, and is timed so."""

from enum import Enum
from typing import Any

import torch
from torch.profiler import ProfilerAction as ProfilerAction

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


class profile(torch.profiler.profile):
    def __init__(
        self, *, activities: Any = None, experimental_config: Any = None, **options: Any
    ) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Any:
    return torch.profiler.schedule(
        wait=wait,
        warmup=warmup,
        active=active,
        repeat=repeat,
        skip_first=skip_first,
        skip_first_wait=skip_first_wait,
    )


def tensorboard_trace_handler(
    dir_name: Any = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Any:
    """Writes a Chrome trace, `*.pt.trace.json`, by default in the working folder."""
    return torch.profiler.tensorboard_trace_handler(str(dir_name or "."), worker_name)
