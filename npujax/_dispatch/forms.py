"""The faster ways to compute a pass, and the reasons for which one declines a call.

A form declines when the call is traced, for its shapes, dtypes and options, or when the program is
lowered. Only the lowering shows the platform, the devices, and whether this is an export. A reason
completes a sentence that begins with the form's name: "cuDNN" "takes only 16-bit inputs".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._cpu import native
from npujax._dispatch import gpu
from npujax._dispatch.switch import Choice

# As a form's platform, these stand for every one but the CPU, and for every one.
ACCELERATORS, EVERYWHERE = "accelerators", "everywhere"
KERNEL_FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)

Declines = Callable[..., str | None]


class Program(NamedTuple):
    """What the lowering knows of the program that a call is part of."""

    platform: str
    is_portable: bool  # It is exported, or lowered for several platforms.
    is_partitioned: bool  # The compiler splits it over devices, which `shard_map` would do itself.


@dataclass(frozen=True, eq=False)
class Form:
    """One way to compute what a pass's formula computes.

    Attributes:
        name: What `explain` calls it.
        platform: JAX's name for the platform that it runs on, such as "cuda", or one named above.
        function: It takes the formula's arguments. A CPU's kernel takes a `native.Run` before them.
        is_opaque: Whether it calls code that XLA cannot see into. `kernels(False)` turns such a
            form off, and it declines symbolic and empty shapes, exports and partitioned programs.
        is_on_by_default: Otherwise it is off until `kernels("mosaic")` turns it on.
        is_for_one_device: Whether XLA would gather its arguments in a program that it splits, as
            it would an opaque form's. It then declines.
        dtypes: Those that its arguments and results may have, or None for any.
        declines: From the formula's arguments, why it cannot serve them, or None if it can.
        least_size: With fewer values in its arguments, the formula is the faster.
    """

    name: str
    platform: str
    function: Callable[..., Any]
    is_opaque: bool = False
    is_on_by_default: bool = True
    is_for_one_device: bool = False
    dtypes: frozenset[np.dtype] | None = None
    declines: Declines | None = None
    least_size: int = 0

    @property
    def is_cpu_kernel(self) -> bool:
        return self.is_opaque and self.platform == "cpu"

    @property
    def is_gpu_kernel(self) -> bool:
        return self.is_opaque and self.platform == "cuda"

    def runs_on(self, platform: str) -> bool:
        is_among_accelerators = self.platform == ACCELERATORS and platform != "cpu"
        return self.platform in (platform, EVERYWHERE) or is_among_accelerators

    def is_asked_for(self, choice: Choice) -> bool:
        return self.is_on_by_default or choice.with_mosaic

    def why_not_here(self, choice: Choice) -> str | None:
        """Why it serves no call on this machine, with the user's choice of kernels."""
        if self.is_opaque and not choice.is_on:
            return "is switched off"
        if self.is_cpu_kernel and choice.instruction_set is None:
            return "was not built"
        if self.is_gpu_kernel and gpu.compute_capability() is None:
            return "needs an NVIDIA GPU as JAX's default device"
        if not self.is_asked_for(choice):
            return 'is off until npujax.kernels("mosaic") turns it on'
        return None

    def why_not_arrays(self, arrays: Sequence[Any]) -> str | None:
        """`arrays` are a call's arguments and results."""
        for array in arrays:
            if self.dtypes is not None and array.dtype not in self.dtypes:
                return f"does not take {array.dtype}"
            if self.is_opaque and not checks.is_static(*array.shape):
                return "does not take a symbolic size"
            if self.is_opaque and array.size == 0:
                return "does not take an empty array"
        return None

    def why_not_program(self, program: Program, size: Any, choice: Choice) -> str | None:
        """`size` is the number of values that one call of this form would get."""
        if self.is_opaque and program.is_portable:
            return "cannot be part of an exported program"
        if (self.is_opaque or self.is_for_one_device) and program.is_partitioned:
            return "runs on several devices only inside a shard_map over every mesh axis"
        if size < self.least_size and not choice.every_size:
            return "is slower than the formula at this size"
        return None


def cpu_kernel(
    function: Callable[..., Any],
    dtypes: Sequence[Any],
    *,
    declines: Declines | None = None,
    least_size: int = 0,
    name: str = "the CPU's kernel",
) -> Form:
    """The form that calls C++ through `function`. Its arrays may have only these `dtypes`."""
    declared = frozenset(map(np.dtype, dtypes))
    if unknown := declared - set(native.DTYPES):
        names = ", ".join(sorted(map(str, unknown)))
        raise TypeError(f"a kernel cannot be given {names}: add it to native.py and call.h first")
    return Form(
        name,
        "cpu",
        function,
        is_opaque=True,
        dtypes=declared,
        declines=declines,
        least_size=least_size,
    )


def gpu_library(name: str, function: Callable[..., Any], declines: Declines) -> Form:
    """The form that calls a library's kernel. It also declines at a `NotImplementedError`."""
    return Form(name, "cuda", function, is_opaque=True, declines=declines)


def mosaic_kernel(
    function: Callable[..., Any],
    dtypes: Sequence[Any],
    declines: Declines,
    *,
    is_on_by_default: bool,
) -> Form:
    """The form that calls a GPU kernel of our own. Turn it on once it has been run on a card."""
    return Form(
        "the Mosaic kernel",
        "cuda",
        function,
        is_opaque=True,
        is_on_by_default=is_on_by_default,
        dtypes=frozenset(map(np.dtype, dtypes)),
        declines=declines,
    )


def for_accelerators(function: Callable[..., Any], declines: Declines | None = None) -> Form:
    """The form in plain JAX for GPUs and TPUs, where the formula is shaped for a CPU."""
    return Form("formula for accelerators", ACCELERATORS, function, declines=declines)
