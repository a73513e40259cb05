"""Crosses from PyTorch's tensors to JAX and back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax.torch import _private
from npujax.torch._device import devices

# Each program keeps megabytes and dozens of memory maps, of which Linux allows 65530. Buckets keep
# most runs far below this number.
MOST_PROGRAMS = 512

_compiled = 0  # By anyone in this process.
_kept = 0  # By the stand-in, since JAX's caches were last cleared.
_first_user: int | None = None


def _count_compilation(event: str, duration_secs: float, **details: Any) -> None:
    global _compiled
    _compiled += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(_count_compilation)


@contextmanager
def card_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None


@contextmanager
def computing() -> Iterator[None]:
    """On the CPU, where the memory is, with 64-bit types kept, and raising what a card raises."""
    global _first_user, _kept
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():  # JAX's threads did not survive the fork, and it would hang.
        raise RuntimeError(devices.BAD_FORK)
    if _kept >= MOST_PROGRAMS:
        jax.clear_caches()
        _kept = 0
    before = _compiled
    with card_errors(), jax.default_device("cpu"), jax.enable_x64(), _private.inside_a_kernel():
        yield
    _kept += _compiled - before


def array_of(host: Tensor) -> np.ndarray:
    """A view of a CPU tensor, which JAX reads in place if it is contiguous and aligned."""
    host = host.resolve_neg()
    name = card.dtype_name(host)
    if name.startswith(("bfloat16", "float8")):  # NumPy has these only from JAX.
        bits = torch.int16 if host.dtype == torch.bfloat16 else torch.int8
        return host.view(bits).numpy().view(getattr(jnp, name))
    if name.startswith(("float4", "quint4")):
        raise NotImplementedError(f"a tensor of {name} is not implemented")
    return host.numpy()
