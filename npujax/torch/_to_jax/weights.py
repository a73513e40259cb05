"""A module's parameters and buffers as arrays, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from npujax._core import checks
from npujax._core.wrapped import unwrapped
from npujax.torch._private import tracing
from npujax.torch._to_jax import wide
from npujax.torch._to_jax.arrays import array_of, numpy_dtype, tensor_of


def require_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("module must be the torch.nn.Module itself, and not its TorchScript")


def first_names(named: Any) -> dict[str, str]:
    """For each name in `named_parameters` or `named_buffers`, the first name of its tensor."""
    by_tensor: dict[int, str] = {}
    return {name: by_tensor.setdefault(id(t), name) for name, t in named(remove_duplicate=False)}


def owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule that has a tensor, and what it calls it."""
    path, _, own_name = name.rpartition(".")
    return module.get_submodule(path), own_name


def copied(name: str, tensor: Tensor) -> jax.Array:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no shape yet: call the lazy module once first")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, and so has no values")
    if tensor.layout != torch.strided or tensor.is_quantized or not tracing.is_plain(tensor):
        raise TypeError(f"{name} must be a plain, dense tensor, got a {type(tensor).__name__}")
    array = array_of(tensor)
    wide.require_to_fit(name, array)
    if array.dtype.kind in "fc" and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
        raise TypeError(
            f"{name} is {array.dtype}, which JAX would round. {wide.TURN_ON}, or convert it"
        )
    return jax.block_until_ready(jnp.array(array))


def as_array(name: str, value: Any) -> jax.Array:
    """What `apply` was given. JAX would read NumPy's memory after the call has returned."""
    value = unwrapped(value)
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, Tensor):
        value = array_of(value)
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    wide.require_to_fit(name, np.asarray(value))
    return jnp.asarray(np.array(value))


def require_names(kind: str, given: Any, required: Any, is_allowed: Any = None) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{kind} must be a dictionary of arrays, got {type(given).__name__}")
    missing = [name for name in required if name not in given]
    unknown = [n for n in given if n not in required and not (is_allowed and is_allowed(n))]
    problems = [f"lacks {_some(missing)}"] if missing else []
    problems += [f"has {_some(unknown)}, which the module lacks"] if unknown else []
    if problems:
        raise ValueError(f"{kind} {', and '.join(problems)}")


def _some(names: list[Any]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def require_shape(name: str, array: Any, tensor: Tensor) -> None:
    if tuple(array.shape) != tensor.shape:
        expected = tuple(tensor.shape)
        raise ValueError(f"{name} must have the module's shape, {expected}, got {array.shape}")


def can_become_a_buffer(module: nn.Module, name: Any) -> bool:
    """A module may register a buffer as it runs, or give a value to one that is None."""
    try:
        owner, own_name = owner_of(module, str(name))
    except AttributeError:
        return False
    return own_name in tracing.buffers_of(owner) or not hasattr(owner, own_name)


def load(module: nn.Module, params: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
    require_module(module)
    own_params, own_buffers = dict(module.named_parameters()), dict(module.named_buffers())
    require_names("params", params, own_params)
    require_names("buffers", buffers, own_buffers, lambda name: can_become_a_buffer(module, name))
    targets = own_params | own_buffers
    sources = {name: _on_host(name, value) for name, value in {**params, **buffers}.items()}
    replaced = [n for n in buffers if _is_replaced(module, n, targets.get(n), sources[n])]
    for name, target in targets.items():
        if name not in replaced:
            _check(name, sources[name], target)

    with torch.no_grad():
        for name, target in targets.items():
            if name not in replaced:
                target.copy_(tensor_of(sources[name]))
    device = next((target.device for target in targets.values()), None)
    aliases = first_names(module.named_buffers)
    for name in replaced:
        tensor = tensor_of(sources[name]).to(targets.get(name, device))
        for alias in {name, *(alias for alias, first in aliases.items() if first == name)}:
            owner, own_name = owner_of(module, alias)
            tracing.buffers_of(owner)[own_name] = tensor


def _on_host(name: str, value: Any) -> np.ndarray:
    if checks.is_traced(value):
        raise TypeError(f"{name} is traced: call load_from_jax outside jit, grad and vmap")
    is_on_host = isinstance(value, np.ndarray | np.generic)
    return np.asarray(value if is_on_host else as_array(name, value))


def _is_replaced(module: nn.Module, name: str, buffer: Tensor | None, array: np.ndarray) -> bool:
    """A cache may have grown. A buffer of `state_dict` keeps its shape, unless it is empty."""
    if buffer is None:
        return True
    may_grow = buffer.numel() == 0 or not tracing.is_persistent(*owner_of(module, name))
    return may_grow and buffer.shape != array.shape


def _check(name: str, array: np.ndarray, target: Tensor) -> None:
    require_shape(name, array, target)
    if target.is_meta:
        raise ValueError(f"{name} is on the meta device, and so has no memory to write")
    if not torch.can_cast(tensor_of(np.zeros(0, array.dtype)).dtype, target.dtype):
        raise TypeError(
            f"{name} must be like the module's {numpy_dtype(target.dtype)}, got {array.dtype}"
        )
