"""The `npu` devices: how many there are, and which one is current."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from npujax.torch import _private

MOST = 16  # As in Ascend's largest server.
BAD_FORK = (
    "Cannot re-initialize NPU in forked subprocess. To use NPU with multiprocessing, you must use"
    " the 'spawn' start method"
)
# `transfer_to_npu` adds "cuda", which `torch.compile` shows to a mode before it is translated.
TYPE_NAMES = ["npu"]

_thread = threading.local()
# Scripts choose their devices after their imports, so these are set by the first use of one.
_count: int | None = None
_first_user: int | None = None


def count() -> int:
    if _count is not None:
        return _count
    listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1")
    ids = [entry.strip() for entry in listed.split(",")]
    if listed.strip() in ("", "-1"):
        return 0
    if not all(map(str.isdecimal, ids)) or len(set(ids)) < len(ids) or len(ids) > MOST:
        raise RuntimeError(
            f"ASCEND_RT_VISIBLE_DEVICES must list up to {MOST} different numbers, such as 0,1,"
            f" got {listed!r}"
        )
    return len(ids)


def is_in_bad_fork() -> bool:
    """Whether this process was forked from one that had used a device."""
    return _first_user not in (None, os.getpid())


def current() -> int:
    return getattr(_thread, "index", 0)


def is_npu(device: Any) -> bool:
    return device is not None and torch.device(device).type == "npu"


def index_of(device: Any) -> int:
    """The index that a device, a string or a number names. With none, the current one."""
    global _count, _first_user
    if _count is None:
        _count, _first_user = count(), os.getpid()
    index = device
    if isinstance(device, str | torch.device):
        if not is_npu(device):
            raise ValueError(f"Expected a npu device, but got: {device}")
        index = torch.device(device).index
    if index is None:
        index = current()
    if not isinstance(index, int):
        raise TypeError(f"a device must be an int, a string or a torch.device, got {device!r}")
    if not 0 <= index < _count:
        raise RuntimeError(
            f"invalid device npu:{index}: the stand-in has {_count}, and ASCEND_RT_VISIBLE_DEVICES"
            " sets that count"
        )
    return index


def common(devices: Iterable[torch.device]) -> torch.device:
    first, *others = dict.fromkeys(devices)
    if others:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices,"
            f" {first} and {others[0]}!"
        )
    return first


def require_one_npu(operator: str, tensors: Iterable[torch.Tensor]) -> None:
    device = common(tensor.device for tensor in tensors)
    if device.type != "npu":
        raise NotImplementedError(
            f"{operator} needs npu tensors, but got {device} ones; use .npu()"
        )


def set_current(index: int) -> None:
    if index != current():
        _thread.index = index
        # The mode costs time in every call, so it is on only while it is needed.
        _private.device.put_mode_at_the_bottom(_SpellOutIndex, is_on=index != 0)


class _SpellOutIndex(TorchFunctionMode):
    """Makes a bare "npu" the current device. PyTorch's C++ takes it for device 0."""

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("npu", current())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", None) == "to":
            args = [self.spelled(value) for value in args]
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": self.spelled(kwargs["device"])}
        return func(*args, **kwargs or {})

    def spelled(self, value: Any) -> Any:
        is_bare = isinstance(value, str | torch.device) and str(value) in TYPE_NAMES
        return self.device if is_bare else value
