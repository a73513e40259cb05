"""`x[index]` and `x[index] = value`, where PyTorch would ask for a traced value.

Each function returns `NotImplemented` for any other index.
"""

from typing import Any

import torch
from torch import Tensor

from npujax.torch._private import tracing

_aten: Any = torch.ops.aten


def get_item(x: Tensor, index: Any) -> Any:
    if not _has_traced_numbers(index):
        return NotImplemented
    view, rest = _at_traced_numbers(x, index)
    return view[rest]


def set_item(x: Tensor, index: Any, value: Any) -> Any:
    if _has_traced_numbers(index):
        view, rest = _at_traced_numbers(x, index)
        view[rest] = value
        return None
    is_a_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    if is_a_mask and isinstance(value, Tensor) and index.shape == x.shape[: index.ndim]:
        return _set_under_mask(x, index, value.to(x.device, x.dtype))
    return NotImplemented


def _set_under_mask(x: Tensor, mask: Tensor, value: Tensor) -> None:
    """PyTorch's own gradient of this has a shape that depends on the mask."""
    row = x.shape[mask.ndim :]
    by_element = mask.reshape((*mask.shape, *[1] * len(row)))
    if value.ndim <= len(row) or len(value) == 1:
        x.copy_(torch.where(by_element, value.expand(1, *row)[0], x))
    else:
        tracing.claim(mask.sum().item() == len(value))
        x.masked_scatter_(by_element, value.expand(len(value), *row))


def _items_of(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_traced_number(item: Any) -> bool:
    if isinstance(item, tracing.FakeTensor):
        return item.ndim == 0 and item.dtype in (torch.int64, torch.int32)
    return isinstance(item, torch.SymInt)


def _has_traced_numbers(index: Any) -> bool:
    items = _items_of(index)
    bounds = [bound for s in items if isinstance(s, slice) for bound in (s.start, s.stop)]
    return any(map(_is_traced_number, (*items, *bounds)))


def _axes_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1


def _number(item: Any) -> Any:
    return item.item() if isinstance(item, Tensor) else item


def _at_traced_numbers(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """The view that those choose, and the rest of the index."""
    items = _items_of(index)
    in_ellipsis = x.ndim - sum(map(_axes_taken, items))
    axis, rest = 0, []
    for item in items:
        if _is_traced_number(item):
            x = _aten.select(x, axis, _number(item))
            continue
        if isinstance(item, slice) and _has_traced_numbers(item):
            x, item = _narrowed(x, axis, item), slice(None, None, item.step)
        axis += in_ellipsis if item is ... else _axes_taken(item)
        rest.append(item)
    return x, tuple(rest)


def _narrowed(x: Tensor, axis: int, span: slice) -> Tensor:
    """Its length must be fixed, as that of `start : start + 4` is. Then it must lie inside `x`."""
    start, stop = _number(span.start), _number(span.stop)
    if isinstance(start, torch.SymInt) and isinstance(stop, torch.SymInt):
        tracing.claim(start >= 0)
        tracing.claim(stop <= x.shape[axis])
    return _aten.slice(x, axis, start, stop)
