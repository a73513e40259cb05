from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    """Never skips: the stand-in plays every card."""
    return lambda test: test


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A CPU and an `npu` copy of one uniform draw, for `item = [dtype, format, shape]`.

    The format is one of Ascend's memory layouts, which has no effect on values.
    """
    dtype, _, shape = item[:3]
    values = torch.from_numpy(np.asarray(np.random.uniform(minValue, maxValue, shape), dtype))
    return values, values.to("npu" if device is None else device, copy=True)
