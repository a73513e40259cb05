"""`python -m npujax` prints the versions, and which kernels are in use or why none are."""

import platform
import sys
from importlib import metadata

from npujax import __version__
from npujax._core import native, switch


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _kernels() -> str:
    in_use = switch.current().instruction_set
    try:
        supported = ", ".join(native.instruction_sets())
    except native.KernelsMissingError as error:
        return f"none, because {error}"
    return f"{in_use or 'off, because NPUJAX_KERNELS=0'} (this CPU can run {supported})"


if __name__ == "__main__":
    print(f"npujax: {__version__}")
    for package in ("jax", "jaxlib", "numpy", "optax"):
        print(f"{package}: {_version(package)}")
    print(f"Python: {platform.python_version()} on {platform.machine()}")
    try:
        print(f"kernels: {_kernels()}")
    except (ValueError, native.KernelsMissingError) as error:
        sys.exit(f"error: {error}")
