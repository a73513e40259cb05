"""`torch.npu`, which is also `torch_npu.npu`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from npujax.torch import _missing
from npujax.torch._device import devices, generators, queues, storages, tensors

from . import amp, graphs, memory, random, streams, utils
from .graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
    make_graphed_callables,
)
from .markers import mstx
from .memory import (
    caching_allocator_alloc,
    caching_allocator_delete,
    empty_cache,
    empty_virt_addr_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    host_empty_cache,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from .options import (
    CubeMathType,
    aclnn,
    are_compatible_impl_enabled,
    config,
    conv,
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
    get_device_limit,
    get_mm_bmm_format_nd,
    get_stream_limit,
    get_sync_debug_mode,
    get_task_queue_enable,
    is_jit_compile_false,
    matmul,
    reset_stream_limit,
    set_aoe,
    set_compile_mode,
    set_deterministic_level,
    set_device_limit,
    set_mm_bmm_format_nd,
    set_op_timeout_ms,
    set_option,
    set_stream_limit,
    set_sync_debug_mode,
    set_task_queue_enable,
    use_compatible_impl,
)
from .random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from .streams import (
    Event,
    ExternalEvent,
    Stream,
    StreamContext,
    SyncLaunchStream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from .utils import (
    clear_npu_overflow_flag,
    current_blas_handle,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_npu_overflow_flag,
    get_soc_version,
)

globals().update(tensors.LEGACY_TYPES | storages.LEGACY_TYPES)


def init() -> None: ...


_lazy_init = init


def _lazy_call(cb: Callable[[], Any]) -> None:
    """A card would wait until it is initialized, which the stand-in always is."""
    cb()


def is_available() -> bool:
    return devices.count() > 0


def is_initialized() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


is_autocast_enabled = partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = partial(torch.set_autocast_dtype, "npu")


def device_count() -> int:
    return devices.count()


def current_device() -> int:
    return devices.current()


def set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0):
        devices.set_current(devices.index_of(device))


class device:
    """A context in which another device is the current one."""

    def __init__(self, device: Any) -> None:
        self.device = device

    def __enter__(self) -> None:
        self.previous = current_device()
        set_device(self.device)

    def __exit__(self, *exception: Any) -> None:
        set_device(self.previous)


def device_of(tensor: torch.Tensor) -> device:
    return device(tensor.device if tensor.device.type == "npu" else None)


def synchronize(device: Any = None) -> None:
    if torch.compiler.is_dynamo_compiling():  # It knows that name, and cannot follow the rest.
        wait = torch.accelerator.synchronize
        return wait() if device is None else wait(device)
    queues.require_finished("synchronize", devices.index_of(device))


def can_device_access_peer(device_id: Any, peer_device_id: Any) -> bool:
    return devices.index_of(device_id) != devices.index_of(peer_device_id)


def __getattr__(name: str) -> Any:
    if name == "default_generators":
        return tuple(generators.DEFAULTS[: devices.count()])
    raise _missing.no_attribute("torch.npu", name)
