import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from ..formats import npu_format_cast


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    """Never skips: the stand-in plays every card."""
    return lambda test: test


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[Any], Any]:
    """Never skips: the stand-in plays every release."""
    return lambda test: test


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def set_npu_device() -> str:
    torch.get_device_module("npu").set_device(get_npu_device())
    return get_npu_device()


def freeze_rng_state() -> AbstractContextManager[None]:
    """A context that leaves the CPU's generator as it found it."""
    return torch.random.fork_rng(devices=[])


def is_iterable(obj: Any) -> bool:
    return isinstance(obj, Iterable) and getattr(obj, "ndim", 1) > 0


def iter_indices(tensor: torch.Tensor) -> Iterable[Any]:
    return np.ndindex(*tensor.shape) if tensor.ndim > 1 else range(sum(tensor.shape))


def _both(values: np.ndarray, npu_format: int, device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    on_cpu = torch.from_numpy(values)
    on_npu = on_cpu.to(get_npu_device() if device is None else device, copy=True)
    has_format = npu_format != -1 and on_npu.device.type == "npu"
    return on_cpu, npu_format_cast(on_npu, npu_format) if has_format else on_npu


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A CPU and an `npu` copy of one uniform draw, for `item = [dtype, format, shape]`."""
    dtype, npu_format, shape = item[:3]
    values = np.asarray(np.random.uniform(minValue, maxValue, shape), dtype)
    return _both(values, npu_format, device)


def create_dtype_tensor(
    shape: Any,
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: Any = -5,
    max_value: Any = 5,
    no_zero: bool = False,
    device: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As upstream's, it gives int32 for every dtype but bool, float16 and float32."""
    floats: dict[torch.dtype, Any] = {torch.float16: np.float16, torch.float32: np.float32}
    if dtype in floats:
        values = np.asarray(np.random.uniform(min_value, max_value, shape), floats[dtype])
    elif dtype == torch.bool:
        values = np.asarray(np.random.randint(0, 2, shape), bool)
    else:
        values = np.asarray(np.random.randint(min_value, max_value + 1, shape), np.int32)
    if no_zero:
        values[values == 0] = 1
    return _both(values, npu_format if dtype in floats else -1, device)


def test_2args_broadcast(fn: Callable[..., torch.Tensor]) -> list[list[np.ndarray]]:
    """The CPU's and the device's results of `fn`, for two pairs of shapes that broadcast."""

    def results(*shapes: tuple[int, ...]) -> Iterator[np.ndarray]:
        pairs = [create_common_tensor([np.float32, -1, shape], 0, 1) for shape in shapes]
        return (fn(*tensors).cpu().numpy() for tensors in zip(*pairs, strict=True))

    return [list(results((2, 3, 4, 5), shape)) for shape in ((1, 1, 1), (4, 5))]


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]  # pytest would collect it.
