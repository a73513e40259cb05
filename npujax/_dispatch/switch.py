"""The user's choice between the kernels and the formulas."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import jax

from npujax._core import checks
from npujax._cpu import native


class Choice(NamedTuple):
    instruction_set: str | None = None  # Of the CPU's kernels. None if they are off or not built.
    is_on: bool = True  # False turns every opaque form off, on every platform.
    every_size: bool = False  # Otherwise a small pass is left to its formula.
    with_mosaic: bool = False  # Whether it adds our GPU kernels that are off by default.
    is_required: bool = False  # Whether a call that its kernels all decline is an error.
    as_platform: str | None = None  # Takes the forms of this platform, whichever one it runs on.


# Its value is part of `jit`'s cache key. None stands for the environment's choice.
choosing: Any = jax.make_user_context(None)


def kernels(enabled: bool | str = True, *, require: bool = False) -> AbstractContextManager[None]:
    """Turns the kernels off, or the CPU's on at every size, or npujax's own GPU kernels on.

    Otherwise the CPU's kernels and the GPU libraries' are used where they are installed and are the
    faster, unless the environment variable `NPUJAX_KERNELS` holds one of these choices, with 0 and
    1 for the first two.

    Args:
        enabled: False, True, one of the CPU's instruction sets ("baseline", "avx2" or "avx512"), or
            "mosaic" for the usual kernels and those of mHC for NVIDIA GPUs.
        require: Whether to insist on the kernels, at every size. If an operator has any for this
            device and none takes the call, compiling it is then a `RuntimeError` that says why.

    Returns:
        A context manager. Its choice is part of `jit`'s cache key, so it also acts on a function
        that is already jitted.

    Raises:
        RuntimeError: The CPU's kernels were asked for, and were not built.
        ValueError: The CPU lacks that instruction set, or kernels that are off are required.

    Examples:
        >>> import jax.numpy as jnp, npujax
        >>> with kernels(False):
        ...     print(npujax.mhc_sinkhorn(jnp.zeros((1, 1)), eps=0))
        [[1.]]
    """
    is_required = checks.flag("require", require)
    if isinstance(enabled, str) and enabled == "mosaic":
        choice = Choice(_usual_set(), every_size=is_required, with_mosaic=True)
    elif isinstance(enabled, str):
        choice = Choice(_supported("enabled", enabled), every_size=True)
    elif checks.flag("enabled", enabled):
        if not is_required:  # A GPU's user may require only its libraries.
            native.instruction_sets()  # If they were not built, it raises with the cause.
        choice = Choice(_usual_set(), every_size=True)
    elif is_required:
        raise ValueError("require=True needs the kernels to be enabled")
    else:
        choice = Choice(is_on=False)
    return choosing(choice._replace(is_required=is_required))


def current() -> Choice:
    return choosing.value or _from_environment()


@cache
def _from_environment() -> Choice:
    setting = os.environ.get("NPUJAX_KERNELS", "")
    if setting == "0":
        return Choice(is_on=False)
    if setting == "1":
        return Choice(native.instruction_sets()[-1], every_size=True)
    if setting in ("", "mosaic"):
        return Choice(_widest_if_built(), with_mosaic=setting == "mosaic")
    return Choice(_supported("NPUJAX_KERNELS", setting))


def _usual_set() -> str | None:
    return _from_environment().instruction_set or _widest_if_built()


def _widest_if_built() -> str | None:
    try:
        return native.instruction_sets()[-1]
    except native.KernelsMissingError:
        return None


def _supported(name: str, instruction_set: str) -> str:
    supported = native.instruction_sets()
    if instruction_set not in supported:
        raise ValueError(
            f"{name} must be 0, 1, mosaic or an instruction set of this CPU"
            f" ({', '.join(supported)}), got {instruction_set!r}"
        )
    return instruction_set
