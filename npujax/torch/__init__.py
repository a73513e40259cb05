"""An opt-in stand-in for `torch_npu`, in which npujax computes the Ascend operators.

Start it with `python -m npujax.torch script.py`, with `pytest -p npujax.torch`, or by calling
`install()` before the first `import torch_npu`.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

from npujax.torch import _warnings
from npujax.torch._warnings import CardWarning

__all__ = ["CardWarning", "install"]

# Holds the `torch_npu` package, and the entry point by which `import torch` loads it in a child.
_PATH = Path(__file__).with_name("_path")
# The device is built on private interfaces of PyTorch, which change between its releases.
_RELEASES = "2.10", "2.11", "2.12", "2.13", "2.14"


def install(*, strict: bool = False) -> None:
    """Adds the `npu` device to PyTorch and makes `import torch_npu` work.

    That lasts for this process and the Python processes that it starts. A second call does nothing,
    unless it turns `strict` on.

    Args:
        strict: Each `CardWarning` is from then on an error.

    Raises:
        RuntimeError: The real `torch_npu` is installed, PyTorch is missing or of another release,
            or another custom device has taken its one place.

    Examples:
        >>> install()
        >>> import torch
        >>> torch.ones(1).npu().device
        device(type='npu', index=0)
    """
    _check_environment()
    if strict:
        _warnings.make_strict()
    if str(_PATH) not in sys.path:
        sys.path.append(str(_PATH))
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if str(_PATH) not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([*inherited, str(_PATH)])
    importlib.import_module("torch_npu")


def _check_environment() -> None:
    found = importlib.util.find_spec("torch_npu")
    if found and found.origin and _PATH not in Path(found.origin).parents:
        raise RuntimeError(
            f"the real torch_npu is installed ({found.origin}), and the stand-in would take its"
            " place; use an environment without it"
        )
    needs = f"the stand-in needs PyTorch {_RELEASES[0]} to {_RELEASES[-1]}"
    if not importlib.util.find_spec("torch"):
        raise RuntimeError(f"{needs}: pip install 'torch=={_RELEASES[-1]}.*'")
    import torch

    if ".".join(torch.__version__.split(".")[:2]) not in _RELEASES:
        raise RuntimeError(f"{needs}, got {torch.__version__}")
    from npujax.torch import _private

    owner = _private.custom_device_name()
    if owner != "privateuseone" and "torch_npu" not in sys.modules:
        raise RuntimeError(f"PyTorch has room for one custom device, and {owner!r} has taken it")


def pytest_addoption() -> None:
    """The first hook that pytest calls: it runs before any `conftest.py` is imported."""
    install()
