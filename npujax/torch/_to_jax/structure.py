"""Makes JAX pytrees of the objects in which a module returns its tensors.

transformers' `ModelOutput` and caches are such objects. Each class is registered with JAX when it
is first met.
"""

import dataclasses
import enum
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from npujax.torch._to_jax import numbers

ARRAYS = jax.Array, np.ndarray, np.generic, torch.Tensor
# An attribute of these types is a setting, which `jit` must not trace.
_SETTINGS = (
    *(bool, int, float, complex, str, bytes, type, enum.Enum, torch.dtype, torch.device),
    *(torch.nn.Module, types.FunctionType, types.BuiltinFunctionType, types.MethodType, partial),
)


@jax.tree_util.register_static
class Text(str):
    """A string that `jit` can return."""


def register_classes(tree: Any, is_wanted: Callable[[Any], bool] = lambda item: True) -> None:
    for leaf in jax.tree.leaves(tree):
        if _can_open(leaf) and is_wanted(leaf):
            if jax.tree_util.all_leaves([leaf]):  # An earlier leaf may have had its class.
                jax.tree_util.register_pytree_with_keys(type(leaf), _opened, _closed)
            register_classes([child for _, child in _opened(leaf)[0]], is_wanted)


def holds_arrays(item: Any, links: int = 4) -> bool:
    if not _can_open(item) or links == 0:
        return isinstance(item, ARRAYS)
    children = [child for _, child in _opened(item)[0]]
    return any(holds_arrays(leaf, links - 1) for leaf in jax.tree.leaves(children))


def _can_open(item: Any) -> bool:
    if isinstance(item, (*ARRAYS, *_SETTINGS, *numbers.TRACED, types.ModuleType)):
        return False
    is_a_container = isinstance(item, dict | list | tuple)
    return is_a_container or dataclasses.is_dataclass(item) or hasattr(item, "__dict__")


def _opened(item: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Its children with their keys, and the rest of it."""
    attributes = dict(getattr(item, "__dict__", {}))
    if dataclasses.is_dataclass(item) and not attributes:
        attributes = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    children: list[tuple[Any, Any]] = []
    mirrored = []
    if isinstance(item, dict):
        children += [(DictKey(key), value) for key, value in item.items()]
        mirrored = [key for key, value in item.items() if attributes.get(key, item) is value]
    elif isinstance(item, list | tuple):
        children += [(SequenceKey(place), value) for place, value in enumerate(item)]
    settings = []
    for name, value in attributes.items():
        if name not in mirrored:
            leaves, structure = jax.tree.flatten(value)
            if leaves and all(isinstance(leaf, _SETTINGS) for leaf in leaves):
                settings.append((name, structure, tuple(leaves)))
            else:
                children.append((GetAttrKey(name), value))
    keys = tuple(key for key, _ in children)
    return children, (type(item), keys, tuple(mirrored), tuple(settings))


def _closed(rest: Any, children: Any) -> Any:
    """No `__init__` runs, since JAX may give anything at all for a child."""
    kind, keys, mirrored, settings = rest
    pairs = list(zip(keys, children, strict=True))
    in_order = [child for key, child in pairs if isinstance(key, SequenceKey)]
    item = kind(in_order) if issubclass(kind, list | tuple) else kind.__new__(kind)
    for name, structure, leaves in settings:
        object.__setattr__(item, name, structure.unflatten(leaves))
    for key, child in pairs:
        if isinstance(key, DictKey):
            item[key.key] = child
            if key.key in mirrored:
                object.__setattr__(item, key.key, child)
        elif isinstance(key, GetAttrKey):
            object.__setattr__(item, key.name, child)
    return item


@dataclasses.dataclass(frozen=True)
class Structure:
    """A tree without its arrays. Its other leaves are constants."""

    tree: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(cls, tree: Any) -> tuple["Structure", list[Any]]:
        """The arrays too."""
        leaves, definition = jax.tree.flatten(tree, lambda item: type(item) is torch.Size)
        constants = tuple(_Array if isinstance(leaf, ARRAYS) else leaf for leaf in leaves)
        return cls(definition, constants), [leaf for leaf in leaves if isinstance(leaf, ARRAYS)]

    def filled(self, arrays: Any, constant: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is _Array else constant(leaf) for leaf in self.leaves]
        return self.tree.unflatten(leaves)


class _Array:
    """The mark of an array's place."""
