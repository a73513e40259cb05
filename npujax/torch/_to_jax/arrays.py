"""Tensors as arrays, and back."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise NotImplementedError(f"JAX has no {name}")
    return jnp.dtype(name)


def torch_dtype(dtype: Any) -> torch.dtype:
    name = np.dtype(dtype).name
    if not hasattr(torch, name):
        raise TypeError(f"PyTorch has no {name}")
    return getattr(torch, name)


def array_of(tensor: Tensor) -> np.ndarray:
    """It shares the memory of a tensor that is on the CPU."""
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = numpy_dtype(host.dtype)
    if dtype.name.startswith(("bfloat16", "float8")):  # NumPy has these only from JAX.
        bits = torch.int16 if host.dtype == torch.bfloat16 else torch.int8
        return host.view(bits).numpy().view(dtype)
    return host.numpy()


def tensor_of(array: Any) -> Tensor:
    """A copy on the CPU."""
    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
    array_of(tensor)[...] = array
    return tensor


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two real tensors have an element in common."""
    if a.is_meta or b.is_meta or a.untyped_storage() is not b.untyped_storage():
        return False
    return np.shares_memory(_addresses(a), _addresses(b))


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array that lies where the tensor does. It must not be read."""
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    place = {"data": (tensor.data_ptr() or 1, True), "strides": strides, "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={"shape": tuple(tensor.shape), **place}))
