"""The two `npu` devices: which one is current, and their random generators."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

COUNT = 2

generators = [torch.Generator().manual_seed(torch.initial_seed()) for _ in range(COUNT)]
# How many of Ascend's operators have drawn dropout from each generator since it was seeded.
offsets = [0] * COUNT
_thread = threading.local()


def next_dropout_stream(index: int) -> tuple[int, int]:
    """Its seed, as the signed 64 bits that a schema's `int` holds, and its offset."""
    offsets[index] += 1
    return ctypes.c_int64(generators[index].initial_seed()).value, offsets[index] - 1


def current() -> int:
    return getattr(_thread, "index", 0)


def index_of(device: Any) -> int:
    """The index that a device, a string or a number names. With none, the current one."""
    index = device
    if isinstance(device, str | torch.device):
        if torch.device(device).type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        index = torch.device(device).index
    if index is None:
        return current()
    if not isinstance(index, int):
        raise TypeError(f"a device must be an int, a string or a torch.device, got {device!r}")
    if not 0 <= index < COUNT:
        raise RuntimeError(f"invalid device npu:{index}: the stand-in has {COUNT} devices")
    return index


def common(devices: Iterable[torch.device]) -> torch.device:
    first, *others = dict.fromkeys(devices)
    if others:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices,"
            f" {first} and {others[0]}!"
        )
    return first


def set_current(index: int) -> None:
    _thread.index = index
    # The mode costs time in every call, so it is on only while it is needed. It goes at the bottom
    # of the stack, out of the way of open `with` blocks, but a default device must stay below it.
    stack = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    stack = [mode for mode in reversed(stack) if not isinstance(mode, _SpellOutIndex)]
    if index:
        default: DeviceContext | None = getattr(
            torch._GLOBAL_DEVICE_CONTEXT, "device_context", None
        )
        stack.insert(int(default in stack), _SpellOutIndex())
    for mode in stack:
        torch.overrides._push_mode(mode)


class _SpellOutIndex(TorchFunctionMode):
    """Makes a bare "npu" the current device. PyTorch's C++ takes it for device 0."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def spelled(value: Any) -> Any:
            bare = isinstance(value, str | torch.device) and str(value) == "npu"
            return torch.device("npu", current()) if bare else value

        if func is torch.Tensor.to:
            args = map(spelled, args)
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": spelled(kwargs["device"])}
        return func(*args, **kwargs or {})


@contextmanager
def drawing_from(index: int) -> Iterator[None]:
    """Lends a device's random state to the CPU's generator: not every kernel can be given one."""
    own = torch.get_rng_state()
    torch.set_rng_state(generators[index].get_state())
    try:
        yield
    finally:
        generators[index].set_state(torch.get_rng_state())
        torch.set_rng_state(own)
