"""How many bytes an ordinary operator will take, found before the host allocates them."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax.torch import _private
from npujax.torch._private.operators import OpOverload

_aten = torch.ops.aten


class _Layout(NamedTuple):
    """What the size of a result can depend on, of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    held: int  # The bytes of its storage, if the operator may resize that.


def new_bytes(op: OpOverload, arguments: dict[str, Any], resized: set[str]) -> int:
    """The `arguments` are on the host. It is 0 where that cannot be told without running it."""
    if not (resized or _has_a_new_result(op)):
        return 0
    if op is _aten.repeat_interleave.Tensor:
        return int(arguments["repeats"].sum()) * arguments["repeats"].itemsize
    if op is _aten.bincount.default and arguments["self"].numel():
        return 4 * max(int(arguments["self"].max()) + 1, arguments.get("minlength", 0))
    described = [(name, _described(value, name in resized)) for name, value in arguments.items()]
    return _new_bytes(op, tuple(described), torch.get_default_dtype())


@cache
def _has_a_new_result(op: OpOverload) -> bool:
    results = _private.operators.schema_of(op).returns
    return any(not result.alias_info and "Tensor" in str(result.type) for result in results)


def _described(value: Any, is_resized: bool) -> Any:
    """As a key of a cache. A number's type is part of it, since 1 equals 1.0 and True."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        held = value.untyped_storage().nbytes() if is_resized else 0
        return _Layout(tuple(value.shape), value.stride(), value.dtype, held)
    if isinstance(value, list):
        return list, tuple(_described(item, is_resized) for item in value)
    return type(value), None if isinstance(value, torch.Generator | Tensor) else value


def _without_memory(described: Any, held: dict[int, int]) -> Any:
    """Its tensors are on the device "meta". `held` gains the bytes that they stand for."""
    if isinstance(described, _Layout):
        shape, stride, dtype, held_bytes = described
        tensor = _aten.empty_strided(shape, stride, dtype=dtype, device="meta")
        storage = tensor.untyped_storage()
        held[_private.memory.identity_of(storage)] = max(held_bytes, storage.nbytes())
        return tensor
    kind, value = described
    return [_without_memory(item, held) for item in value] if kind is list else value


@lru_cache(4096)
def _new_bytes(op: OpOverload, described: tuple, default_dtype: torch.dtype) -> int:
    held: dict[int, int] = {}
    arguments = {name: _without_memory(value, held) for name, value in described}
    if any(argument.name == "device" for argument in _private.operators.schema_of(op).arguments):
        arguments["device"] = torch.device("meta")
    try:
        results = op(**arguments)
    except Exception:  # It has no such kernel, or the real call is about to say what is wrong.
        return 0
    tensors = [leaf for leaf in _private.operators.tree_leaves(results) if isinstance(leaf, Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    sizes = {_private.memory.identity_of(storage): storage.nbytes() for storage in storages}
    return sum(max(size - held.get(key, 0), 0) for key, size in sizes.items())
