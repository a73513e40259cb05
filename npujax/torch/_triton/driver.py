"""Triton's driver for `npu`. Frameworks ask it how many cores the chip has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.backends import Backend, DriverBase, backends
from triton.backends.compiler import GPUTarget

from npujax.torch import _settings
from npujax.torch._device import devices


class _Utils:
    def get_device_properties(self, device: Any) -> dict[str, int]:
        devices.index_of(device)
        chip = _settings.chip()
        return {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


class _Driver(DriverBase):
    utils = _Utils()

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", _settings.chip().device_name, 0)

    def get_current_device(self) -> int:
        return devices.current()

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", devices.current())

    def get_benchmarker(self) -> Callable[..., Sequence[float]]:
        """The interpreter's times say nothing of a card's. In this tie, the first choice wins."""
        return lambda kernel_call, *, quantiles, **options: [0.0] * len(quantiles)

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("the stand-in interprets Triton's kernels, and compiles none")


def patch() -> None:
    triton.knobs.runtime.interpret = True
    backends.clear()  # Exactly one may be active, and `transfer_to_npu` makes CUDA's seem so.
    backends["ascend"] = Backend(compiler=None, driver=_Driver)
    triton.runtime.driver.set_active(_Driver())
