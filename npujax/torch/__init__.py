"""PyTorch's side of npujax: a way from its modules into JAX, and a stand-in for `torch_npu`.

`to_jax` makes a JAX function of a module. The stand-in is opt-in: start it with
`python -m npujax.torch script.py`, with `pytest -p npujax.torch`, or by calling `install()` before
the first `import torch_npu`.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from npujax.torch import _report, _settings
from npujax.torch._report import events
from npujax.torch._warnings import CardWarning

if TYPE_CHECKING:
    import torch

__all__ = ["CardWarning", "install", "load_from_jax", "to_jax"]

# Holds the `torch_npu` package, and the entry point by which `import torch` loads it in a child.
_PATH = Path(__file__).with_name("_path")
# `ASCEND_HOME_PATH`. It holds nothing but the version of CANN that the stand-in plays.
_CANN = Path(__file__).with_name("_cann")
# This package is built on private interfaces of PyTorch, which change between its releases.
_RELEASES = "2.10", "2.11", "2.12", "2.13", "2.14"


def install(
    *,
    strict: bool = False,
    chip: str | None = None,
    memory: str | int | None = None,
    report: bool = False,
    report_json: str | os.PathLike[str] | None = None,
) -> None:
    """Adds the `npu` device to PyTorch and makes `import torch_npu` work.

    That lasts for this process and the Python processes that it starts, and so do the options. A
    second call changes only the options that it is given, and turns none off.

    Args:
        strict: What fails on a card is from then on an error, and not a `CardWarning`. What only
            differs on a card stays a warning.
        chip: The chip to play: "910B3", which it is at first, "910_93" or "950".
        memory: Each device's memory, as a size such as "64G" or a number of bytes. Tensors that go
            over it raise `torch.OutOfMemoryError`. Without it there is no limit.
        report: Prints a summary on standard error when the process ends: the Ascend operators that
            were called, the warnings, what was missing and the peak memory.
        report_json: Writes the same to this file, for all the ranks on this machine. If the file
            exists, it must be empty or an earlier report.

    Raises:
        ValueError: `chip` or `memory` is not understood, or `report_json` cannot be written
            or replaced.
        RuntimeError: The real `torch_npu` is installed, PyTorch is missing or of another release,
            or another custom device has taken its one place.

    Examples:
        >>> install()
        >>> import torch
        >>> torch.ones(1).npu().device
        device(type='npu', index=0)
    """
    settings = _settings.current
    chip = settings.chip if chip is None else _settings.checked_chip(chip)
    budget = settings.memory if memory is None else _settings.bytes_in(memory)
    json_file = None if report_json is None else _report.checked_file(report_json)
    release = _checked_release()

    settings.chip, settings.memory = chip, budget
    settings.strict = settings.strict or bool(strict)
    _report.start(bool(report), json_file)
    settings.pass_to_children()
    events.settled()

    _put_on_path(_PATH, _PATH / "releases" / release)  # The second has `torch_npu`'s metadata.
    if not os.path.isdir(os.environ.get("ASCEND_HOME_PATH", "")):
        os.environ["ASCEND_HOME_PATH"] = str(_CANN)
    importlib.import_module("torch_npu")


def to_jax(
    module: torch.nn.Module, *, returns_params: bool = False
) -> tuple[Callable[..., Any], dict[str, jax.Array], dict[str, jax.Array]]:
    """A PyTorch module as a pure JAX function, and copies of its tensors.

        apply, params, buffers = to_jax(module)
        output, buffers = apply(params, buffers, *inputs, key=key, **named_inputs)

    `apply` works under `jit`, `grad`, `vmap` and sharding, and its gradients are PyTorch's own. It
    traces the module as it then is, once for each set of shapes, and leaves it unchanged. Its
    inputs are arrays or Python constants, and only a module that draws needs `key`. What cannot be
    traced, such as `if tensor:`, is an error that gives the module's line.

    Args:
        module: On the CPU or on the stand-in's `npu`. It may call `torch_npu`.
        returns_params: Makes `apply` give `(output, params, buffers)`. A module that writes a
            parameter needs it, as `nn.Embedding(max_norm=...)` does.

    Returns:
        `apply`, and the parameters and the buffers as flat dictionaries under PyTorch's names. A
        tied weight appears once.

    Raises:
        TypeError: `module` is not a module, or one of its tensors is not dense, or is float64
            while JAX's x64 is off.
        ValueError: A tensor has no values, as on the `meta` device or in a lazy module.
        OverflowError: An integer does not fit in 32 bits, and x64 is off.

    Examples:
        >>> import jax, jax.numpy as jnp, torch
        >>> apply, params, buffers = to_jax(torch.nn.Linear(2, 1))
        >>> def loss(params):
        ...     output, _ = apply(params, buffers, jnp.array([[3.0, 4.0]]))
        ...     return output.sum()
        >>> print(jax.jit(jax.grad(loss))(params)["weight"])
        [[3. 4.]]
    """
    _require_release("to_jax")
    from npujax.torch._to_jax import convert, weights

    weights.require_module(module)
    params = {name: weights.copied(name, tensor) for name, tensor in module.named_parameters()}
    buffers = {name: weights.copied(name, tensor) for name, tensor in module.named_buffers()}
    return convert.Converted(module, bool(returns_params)).apply, params, buffers


def load_from_jax(
    module: torch.nn.Module, params: Mapping[str, Any], buffers: Mapping[str, Any]
) -> None:
    """Copies arrays into the module's own tensors, which keep their dtypes, devices and ties.

    If anything is refused, nothing is written.

    Args:
        module: The one that was given to `to_jax`, or another like it.
        params: An array for each of its parameters, under the names that `to_jax` gives.
        buffers: The same for its buffers.

    Raises:
        ValueError: A name is missing or unknown, or a shape is not the module's.
        TypeError: A value is not an array, or holds floats where the module has integers.

    Examples:
        >>> import torch
        >>> module = torch.nn.Linear(1, 1)
        >>> _, params, buffers = to_jax(module)
        >>> load_from_jax(module, {name: 0 * array + 2 for name, array in params.items()}, buffers)
        >>> module(torch.ones(1)).item()
        4.0
    """
    _require_release("load_from_jax")
    from npujax.torch._to_jax import weights

    weights.load(module, params, buffers)


def _put_on_path(*folders: Path) -> None:
    """In place of a parent's, which may be another copy of npujax: a clone, or an installed one."""

    def with_folders(entries: list[str]) -> list[str]:
        others = [entry for entry in entries if not _is_a_stand_ins(Path(entry))]
        return [*others, *map(str, folders)]

    sys.path[:] = with_folders(sys.path)
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    os.environ["PYTHONPATH"] = os.pathsep.join(with_folders(inherited))


def _is_a_stand_ins(path: Path) -> bool:
    """Whether it is within the `_PATH` of any copy of npujax."""
    return "/npujax/torch/_path/" in f"{path.as_posix()}/"


def _checked_release() -> str:
    """PyTorch's, such as "2.13", if the stand-in can start beside it."""
    found = importlib.util.find_spec("torch_npu")
    if found and found.origin and not _is_a_stand_ins(Path(found.origin)):
        raise RuntimeError(
            f"the real torch_npu is installed ({found.origin}), and the stand-in would take its"
            " place; use an environment without it"
        )
    release = _require_release("the stand-in")
    from npujax.torch import _private

    owner = _private.device.custom_device_name()
    if owner != "privateuseone" and "torch_npu" not in sys.modules:
        raise RuntimeError(f"PyTorch has room for one custom device, and {owner!r} has taken it")
    return release


def _require_release(user: str) -> str:
    needs = f"{user} needs PyTorch {_RELEASES[0]} to {_RELEASES[-1]}"
    if not importlib.util.find_spec("torch"):
        raise RuntimeError(f"{needs}: pip install 'torch=={_RELEASES[-1]}.*'")
    import torch

    release = ".".join(torch.__version__.split(".")[:2])
    if release not in _RELEASES:
        raise RuntimeError(f"{needs}, got {torch.__version__}")
    return release


def pytest_addoption() -> None:
    """The first hook that pytest calls: it runs before any `conftest.py` is imported."""
    install()


def __dir__() -> list[str]:
    """What completion offers. pytest finds its hook here too."""
    return [*__all__, "pytest_addoption"]
