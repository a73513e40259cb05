"""`torch_npu.profiler.profiler`: the profile, and the files that it writes."""

from pathlib import Path
from typing import Any

import torch
from torch.profiler import tensorboard_trace_handler as pytorchs_handler

from npujax.torch import _missing, _private


class profile(torch.profiler.profile):
    def __init__(
        self, *, activities: Any = None, experimental_config: Any = None, **options: Any
    ) -> None:
        if options.get("with_stack"):  # Without this, PyTorch's `export_stacks` writes nothing.
            options["experimental_config"] = _private.device.ProfilerConfig(verbose=True)
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)

    def export_stacks(self, output_path: str, metric: str = "self_cpu_time_total") -> Any:
        """The device's time is the CPU's."""
        return super().export_stacks(output_path, metric.replace("_npu_", "_cpu_"))


def tensorboard_trace_handler(
    dir_name: Any = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
    use_gzip: bool = False,
) -> Any:
    """Writes a Chrome trace, `*.pt.trace.json`, by default in the working folder."""
    return pytorchs_handler(str(dir_name or "."), worker_name, use_gzip)


def analyse(profiler_path: str, max_process_number: int = 1, export_type: Any = None) -> None:
    """A card's raw data needs this step. The stand-in's traces are complete when written."""
    if not Path(profiler_path).exists():
        raise FileNotFoundError(f"there is no profile at {profiler_path}")


__getattr__ = _missing.module_getattr(__name__)
