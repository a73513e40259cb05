"""An opt-in stand-in for `torch_npu`, in which npujax computes the Ascend operators.

Start it with `python -m npujax.torch script.py`, with `pytest -p npujax.torch`, or by calling
`install()` before the first `import torch_npu`.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

__all__ = ["install"]

# Holds the `torch_npu` package. Spawned processes inherit `sys.path`, and so the stand-in too.
_PATH = Path(__file__).with_name("_path")
# The device is built on private interfaces of PyTorch, which change between its releases.
_TORCH = "2.13"


def install() -> None:
    """Adds the `npu` device to PyTorch and makes `import torch_npu` work, for this process.

    A second call does nothing. It refuses where the real `torch_npu` is installed.
    """
    found = importlib.util.find_spec("torch_npu")
    if found and found.origin and _PATH not in Path(found.origin).parents:
        raise RuntimeError(
            f"the real torch_npu is installed ({found.origin}), and the stand-in would take its"
            " place; use an environment without it"
        )
    if not importlib.util.find_spec("torch"):
        raise RuntimeError(f"the stand-in needs PyTorch: pip install 'torch=={_TORCH}.*'")
    import torch

    if not torch.__version__.startswith(f"{_TORCH}."):
        raise RuntimeError(f"the stand-in needs PyTorch {_TORCH}, got {torch.__version__}")
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone" and "torch_npu" not in sys.modules:
        raise RuntimeError(f"PyTorch has room for one custom device, and {owner!r} has taken it")
    if str(_PATH) not in sys.path:
        sys.path.append(str(_PATH))
    importlib.import_module("torch_npu")


def pytest_addoption() -> None:
    """The first hook that pytest calls: it runs before any `conftest.py` is imported."""
    install()
