"""Makes PyPI's Triton stand in for triton-ascend: its interpreter runs kernels on `npu` tensors.

Only this file may be imported before Triton is.
"""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from npujax.torch import _private

RELEASE = "3.6"  # The other files replace names that its interpreter keeps private.
_SWITCH = "TRITON_INTERPRET"


def around_import(run_import: Callable[[], None]) -> None:
    """Another release is left as it is. So is one that has a GPU, unless it is to interpret."""
    is_too_late = hasattr(sys.modules["triton"], "language")
    is_wanted = is_asked_for() or not (is_too_late or _private.device.has_gpu())
    if not (is_wanted and _release() == RELEASE):
        run_import()
        return
    with _interpreting():
        run_import()
        from npujax.torch._triton import driver, floats, language, launch

        for part in (driver, floats, language, launch):
            part.patch()


@contextmanager
def _interpreting() -> Iterator[None]:
    """Triton's own functions choose when they are defined. A child process chooses for itself."""
    before = os.environ.get(_SWITCH)
    os.environ[_SWITCH] = "1"
    try:
        yield
    finally:
        del os.environ[_SWITCH]
        if before is not None:
            os.environ[_SWITCH] = before


def is_asked_for() -> bool:
    """Whether the user has asked for Triton's interpreter."""
    return os.environ.get(_SWITCH) == "1"


def is_standing_in() -> bool:
    """It imports Triton, if there is one."""
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton")
    return f"{__name__}.launch" in sys.modules


def _release() -> str | None:
    versions = (found.version for found in importlib.metadata.distributions(name="triton"))
    return next((".".join(version.split(".")[:2]) for version in versions), None)
