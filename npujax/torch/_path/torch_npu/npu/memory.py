"""Memory figures. They count the bytes of `npu` tensors, against the host's memory."""

import os
from typing import Any

from npujax.torch._device import devices, usage


def empty_cache() -> None: ...


def memory_allocated(device: Any = None) -> int:
    return usage.allocated(devices.index_of(device))


def max_memory_allocated(device: Any = None) -> int:
    return usage.peak[devices.index_of(device)]


def reset_peak_memory_stats(device: Any = None) -> None:
    usage.peak[devices.index_of(device)] = memory_allocated(device)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """No such figure is kept."""
    devices.index_of(device)


# Nothing is cached, so no more is reserved than is in use.
memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """`(free, total)`. The total is the host's, and every device's tensors come out of it."""
    devices.index_of(device)
    used = sum(map(usage.allocated, range(devices.count())))
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(total - used, 0), total


def memory_stats(device: Any = None) -> dict[str, int]:
    figures = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    stats = {
        f"{kind}_bytes.all.{name}": figure
        for kind in ("active", "allocated", "requested", "reserved")
        for name, figure in figures.items()
    }
    return stats | {"num_alloc_retries": 0, "num_ooms": 0}


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return (
        f"npujax stand-in, npu:{devices.index_of(device)}, in the host's memory\n"
        f"Allocated memory: {memory_allocated(device)} B now, {max_memory_allocated(device)} B at"
        f" the peak, of {mem_get_info(device)[1]} B\n"
    )
