"""Which NVIDIA GPU, if any, the program that is being traced is for, and which libraries it has."""

import importlib.util
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import backend

AMPERE, HOPPER, BLACKWELL = 8.0, 9.0, 10.0


class DeclinedError(NotImplementedError):
    """A form found only while it was traced that it cannot serve the call. This is the reason."""


def raised(error: BaseException) -> str:
    """A library's refusal, as the reason for which its form declines."""
    first_line = str(error).partition("\n")[0]
    return f"raised {type(error).__name__}: {first_line}"


def compute_capability() -> float | None:
    """That of JAX's default device, or None if it is not NVIDIA's."""
    device = backend.get_default_device()
    is_nvidia = device.platform == "gpu" and not device.compute_capability.startswith("gfx")
    return float(device.compute_capability) if is_nvidia else None


def why_no_tokamax(dtype: np.dtype) -> str | None:
    """Why tokamax's kernels cannot take arrays of this dtype here, or None if they can."""
    if dtype not in (jnp.bfloat16, jnp.float16):
        return "takes only 16-bit inputs"
    if not HOPPER <= (compute_capability() or 0) < BLACKWELL:
        return "is used only on Hopper cards"
    if importlib.util.find_spec("tokamax") is None:
        return "is not installed; npujax's gpu extra has it"
    return None


def tokamax_ops() -> Any:
    """That module. A form imports it only once it is needed, since that takes seconds."""
    try:
        import tokamax  # noqa: F401
    except Exception as error:  # On a JAX that it does not know, it may fail in any way.
        reason = f"is installed, but its import {raised(error)}"
        warnings.warn(f"tokamax {reason}. npujax uses slower formulas instead.", stacklevel=1)
        raise DeclinedError(reason) from error
    return importlib.import_module("npujax._dispatch.tokamax_ops")


def cudnn_version() -> int | None:
    """As in 91002 for 9.10.2. It is None without JAX's plugin for CUDA."""
    for plugin in ("jax_cuda13_plugin", "jax_cuda12_plugin"):
        if importlib.util.find_spec(plugin):
            return importlib.import_module(f"{plugin}._versions").cudnn_get_version()
    return None
