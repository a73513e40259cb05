"""Whose code has called the stand-in."""

import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

_OURS = "npujax", "torch_npu", "torchair", "acl", "contextlib"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def frames() -> Iterator[FrameType]:
    """Those outside the stand-in, from the innermost."""
    frame: FrameType | None = sys._getframe()
    while frame:
        # An Ascend operator is entered through `torch.ops`.
        if package_of(frame) not in _OURS and module_of(frame) != "torch._ops":
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def is_asked_by_the_program() -> bool:
    """And not by PyTorch's own code, which a card serves in its own way. `Module.to` relays."""
    caller = next(frames(), None)
    module = module_of(caller) if caller else ""
    return not module.startswith("torch.") or module == "torch.nn.modules.module"


def outside_pytorch() -> FrameType:
    """The innermost such frame, which may be a library's."""
    callers = list(frames()) or [sys._getframe()]
    return next((frame for frame in callers if not _is_pytorchs(frame)), callers[-1])


def in_users_code() -> FrameType:
    """The innermost frame outside every installed package, if there is one."""
    own = (f for f in frames() if not _is_pytorchs(f) and not _is_installed(f.f_code.co_filename))
    return next(own, None) or outside_pytorch()


def _is_pytorchs(frame: FrameType) -> bool:
    is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")  # By `torch.compile`.
    return is_generated or package_of(frame) == "torch"


@cache
def _is_installed(file: str) -> bool:
    is_a_package = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_a_package or file.startswith((_STANDARD_LIBRARY, "<frozen "))
