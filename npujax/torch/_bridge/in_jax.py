"""Crosses from PyTorch's tensors to JAX and back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax.torch import _private
from npujax.torch._bridge import compiled
from npujax.torch._device import devices

_first_user: int | None = None


@contextmanager
def card_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise RuntimeError(str(error)) from None


@contextmanager
def computing() -> Iterator[None]:
    """On the CPU, where the memory is, with 64-bit types kept, and raising what a card raises."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():  # JAX's threads did not survive the fork, and it would hang.
        raise RuntimeError(devices.BAD_FORK)
    with (
        card_errors(),
        compiled.bounded(),
        jax.default_device("cpu"),
        jax.enable_x64(),
        _private.operators.inside_a_kernel(),
    ):
        yield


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
