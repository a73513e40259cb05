"""Prints the versions, and which kernels are in use or why none are."""

import argparse
import platform
import sys
from importlib import metadata

import jax

from npujax import __version__
from npujax._check import check
from npujax._cpu import native
from npujax._dispatch import switch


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


def _main() -> None:
    parser = argparse.ArgumentParser("python -m npujax", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="also run every kernel that this machine has against the formula, in about a minute",
    )
    args = parser.parse_args()
    print(f"npujax: {__version__}")
    for package in ("jax", "jaxlib", "numpy", "optax", "tokamax"):
        print(f"{package}: {_version(package)}")
    print(f"Python: {platform.python_version()} on {platform.machine()}")
    try:
        print(f"kernels: {_kernels()}")
    except (ValueError, native.KernelsMissingError) as error:
        sys.exit(f"error: {error}")
    if args.check:
        print(f"device: {jax.devices()[0].device_kind}\n")
        sys.exit(0 if check() else 1)


if __name__ == "__main__":
    _main()
