"""Random generators. One for `npu` is a CPU generator under another label."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from npujax.torch._device import devices, queues

_CpuGenerator: Any = torch.Generator
_CPU_STATE_BYTES = len(_CpuGenerator().get_state())


def _require_no_capture(index: int, verb: str) -> None:
    if queues.is_capturing(index):
        raise RuntimeError(f"a generator cannot be {verb} during a capture")


class _AnyGenerator(type(_CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CpuGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        if not devices.is_npu(device):
            return _CpuGenerator(device)
        _require_no_capture(devices.index_of(device), "made")
        return cls.on(devices.index_of(device))

    def on(cls, index: int) -> Any:
        generator = super().__call__()
        generator.index = index
        return generator


class Generator(_CpuGenerator, metaclass=_AnyGenerator):
    """`torch.Generator`. Its state is the CPU generator's and then, unless that is 0, `offset`."""

    index = 0
    offset = 0  # How many of Ascend's operators have drawn dropout from it since it was seeded.

    @property
    def device(self) -> torch.device:
        return torch.device("npu", self.index)

    def manual_seed(self, seed: int) -> "Generator":
        self.offset = 0
        return super().manual_seed(seed)

    def seed(self) -> int:
        self.offset = 0
        return super().seed()

    def get_state(self) -> Tensor:
        state = super().get_state()
        if self.offset == 0:
            return state
        return torch.cat([state, torch.tensor([self.offset], device="cpu").view(torch.uint8)])

    def set_state(self, new_state: Tensor) -> "Generator":
        state, offset = new_state.cpu(), 0
        if state.numel() == _CPU_STATE_BYTES + 8:
            offset = int(state[_CPU_STATE_BYTES:].clone().view(torch.int64))
            state = state[:_CPU_STATE_BYTES]
        super().set_state(state)
        self.offset = offset
        return self

    def clone_state(self) -> "Generator":
        _require_no_capture(self.index, "cloned")
        return Generator.on(self.index).set_state(self.get_state())

    def next_dropout_stream(self) -> tuple[int, int]:
        """Its seed, as the signed 64 bits that a schema's `int` holds, and its offset."""
        self.offset += 1
        return ctypes.c_int64(self.initial_seed()).value, self.offset - 1


DEFAULTS = [Generator.on(index).manual_seed(torch.initial_seed()) for index in range(devices.MOST)]
