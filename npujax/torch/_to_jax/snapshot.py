"""A module's Python state: its attributes, and the lists, dictionaries and objects in those."""

import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from npujax.torch._private import tracing

_PLAIN = bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device
_CONTAINERS = dict, list, set, deque
# What lies further from a module than this, or is longer, is its data and not its state.
_MOST_LINKS, _MOST_ITEMS = 5, 10_000


class Snapshot:
    """Shallow copies of the containers that can be reached from some objects."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}
        pending, seen = deque((root, 0) for root in roots), set()
        while pending:
            item, links = pending.popleft()
            if id(item) in seen:
                continue
            seen.add(id(item))
            container = item if isinstance(item, (*_CONTAINERS, tuple)) else _attributes_of(item)
            if container is None or len(container) > _MOST_ITEMS:
                continue
            if not isinstance(container, tuple):
                self._copies[id(container)] = container, _copy_of(container)
            if container and links < _MOST_LINKS:
                parts = container.values() if isinstance(container, dict) else container
                pending += [(part, links + 1) for part in parts if not isinstance(part, _PLAIN)]

    def signature(self, state: Iterable[Tensor]) -> tuple[Any, ...]:
        """What differs once anything has been changed, other than the values in `state`."""
        of_state = set(map(id, state))

        def of_item(item: Any) -> Any:
            if isinstance(item, _PLAIN):
                return type(item), repr(item)
            if isinstance(item, Tensor):
                version = None if id(item) in of_state else tracing.version_of(item)
                return id(item), item.requires_grad, version
            if isinstance(item, tuple) and len(item) <= _MOST_ITEMS:
                return tuple(map(of_item, item))
            return id(item)

        filled = [(place, copy) for place, (_, copy) in enumerate(self._copies.values()) if copy]
        return tuple((place, tuple(map(of_item, _parts_of(copy)))) for place, copy in filled)

    def restore(self, replacements: Mapping[int, Any] = types.MappingProxyType({})) -> None:
        """`replacements` has, by their `id`, what to put in place of some of the items."""
        for container, copy in self._copies.values():
            if not (container or copy):
                continue
            if isinstance(copy, dict):
                wanted: Any = {key: replacements.get(id(v), v) for key, v in copy.items()}
            else:
                wanted = [replacements.get(id(item), item) for item in copy]
            if list(map(id, _parts_of(container))) != list(map(id, _parts_of(wanted))):
                _refill(container, wanted)


@contextmanager
def as_it_was(snapshot: Snapshot, roots: Iterable[Any]) -> Iterator[None]:
    """Inside, the state is the snapshot's. Afterwards it is again what it is now."""
    now = Snapshot(roots)
    try:
        snapshot.restore()
        yield
    finally:
        now.restore()


def _attributes_of(item: Any) -> dict[str, Any] | None:
    """Python's own objects are left alone, since another thread may be using a queue or a log."""
    is_pythons = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(item, Tensor | type) or (is_pythons and type(item) is not types.SimpleNamespace):
        return None
    attributes = getattr(item, "__dict__", None)
    return attributes if isinstance(attributes, dict) else None


def _copy_of(container: Any) -> Any:
    return dict(container.items()) if isinstance(container, dict) else list(container)


def _parts_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
