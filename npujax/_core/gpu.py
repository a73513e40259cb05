"""Which NVIDIA GPU, if any, the program that is being traced is for."""

import importlib.util

import jax.numpy as jnp
import numpy as np
from jax.extend import backend

AMPERE, HOPPER, BLACKWELL = 8.0, 9.0, 10.0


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
