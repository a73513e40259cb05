"""Memory figures. They count the bytes of `npu` tensors, against a budget or the host's memory."""

from typing import Any

import torch

from npujax.torch import _missing
from npujax.torch._device import devices, usage

_raw_blocks: dict[int, torch.UntypedStorage] = {}  # By their addresses.


def empty_cache() -> None:
    """Nothing is cached, so there is nothing to give back."""


empty_virt_addr_cache = host_empty_cache = ipc_collect = empty_cache


def _set_allocator_settings(settings: str) -> None:
    """They tune a card's cache, and there is none."""


def get_allocator_backend() -> str:
    return "native"


def caching_allocator_alloc(size: int, device: Any = None, stream: Any = None) -> int:
    block = torch.UntypedStorage(size, device=torch.device("npu", devices.index_of(device)))
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw_blocks.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x}")


class NPUPluggableAllocator:
    """Frameworks name it in annotations. It would load a library that calls CANN."""

    __new__ = _missing.function("torch.npu.memory.NPUPluggableAllocator")


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    usage.fractions[devices.index_of(device)] = float(fraction)


def get_per_process_memory_fraction(device: Any = None) -> float:
    return usage.fractions.get(devices.index_of(device), 1.0)


def memory_allocated(device: Any = None) -> int:
    return usage.allocated(devices.index_of(device))


def max_memory_allocated(device: Any = None) -> int:
    return usage.peak[devices.index_of(device)]


def reset_peak_memory_stats(device: Any = None) -> None:
    usage.peak[devices.index_of(device)] = memory_allocated(device)


def reset_accumulated_memory_stats(device: Any = None) -> None:
    usage.refusals[devices.index_of(device)] = 0


# Nothing is cached, so no more is reserved than is in use.
memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """`(free, total)`. Without a budget, all the devices' tensors come out of the host's memory."""
    return usage.free(devices.index_of(device)), usage.total()


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    figures = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    kinds = "active", "allocated", "requested", "reserved"
    stats: dict[str, Any] = {f"{kind}_bytes": {"all": dict(figures)} for kind in kinds}
    return stats | {"num_alloc_retries": 0, "num_ooms": usage.refusals[devices.index_of(device)]}


def memory_stats(device: Any = None) -> dict[str, int]:
    stats: dict[str, int] = {}
    for kind, entry in memory_stats_as_nested_dict(device).items():
        if isinstance(entry, dict):
            stats |= {f"{kind}.all.{name}": figure for name, figure in entry["all"].items()}
        else:
            stats[kind] = entry
    return stats


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return (
        f"npujax stand-in, npu:{devices.index_of(device)}, in the host's memory\n"
        f"Allocated memory: {memory_allocated(device)} B now, {max_memory_allocated(device)} B at"
        f" the peak, of {usage.total()} B\n"
    )


__getattr__ = _missing.module_getattr(__name__)
