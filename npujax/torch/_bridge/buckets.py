"""Pads the axes that keep changing to powers of two, since JAX compiles for each new shape."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npujax._ascend.common.padding import Flat, Layout, Padding, Varying
from npujax._core.alignment import next_power_of_two
from npujax.torch._bridge.call import Call

# An axis's first sizes get programs of their own, so that a run at a fixed length pads nothing.
# It takes two, since a model gives its queries and its keys to the same operators.
_EXACT_SIZES = 2
_FEW = 0  # Up to this length, an axis is padded only this far.
_exact: defaultdict[Any, list[tuple[int, ...]]] = defaultdict(list)


def pad_for_a_server() -> None:
    """Its lengths change from the start, and most of its calls have only a few tokens."""
    global _EXACT_SIZES, _FEW
    _EXACT_SIZES, _FEW = 0, 8


class Side(NamedTuple):
    """How one tensor is padded, or cut back."""

    layout: Layout = ()
    fill: float = 0


class _Part(NamedTuple):
    """Some axes of a tensor. Those that are padded are seen as `[outer, varying, inner]`."""

    sizes: tuple[int, ...]
    padded: Flat | None = None


def _as_flat(entry: Varying | Flat) -> Flat:
    return entry if isinstance(entry, Flat) else Flat(1, entry, 1)


def _true_sizes(entry: Varying | Flat) -> tuple[int, ...]:
    if isinstance(entry, Varying):
        return tuple(entry.sizes)
    return (entry.outer * math.prod(entry.varying.sizes) * entry.inner,)


def parts_of(shape: Sequence[int], layout: Layout) -> list[_Part] | None:
    """None if the shape does not fit the layout."""
    parts, rest = [], tuple(shape)
    for entry in layout:
        sizes = (1,) if entry is None else _true_sizes(entry)
        if not sizes:
            continue
        taken, rest = rest[: len(sizes)], rest[len(sizes) :]
        if entry is not None and taken == sizes:
            parts.append(_Part(taken, _as_flat(entry)))
        elif entry is None or (taken == (1,) and len(sizes) == 1 and isinstance(entry, Varying)):
            parts.append(_Part(taken))
        else:
            return None
    return [*parts, _Part(rest)]


def input_layouts(call: Call, padding: Padding) -> list[Layout]:
    layouts = []
    for index, name in enumerate(call.tensor_names):
        layout = padding.arguments.get(name, ())
        if isinstance(layout, list):
            position = index - call.tensor_names.index(name)
            layout = layout[position] if position < len(layout) else ()
        layouts.append(layout)
    return layouts


def result_shape(shape: Sequence[int], layout: Layout) -> list[int]:
    """A result's shape, with each axis that varies as `layout` spells it."""
    return [size for part in _parts_or_whole(shape, layout) for size in part]


def _parts_or_whole(shape: Sequence[int], layout: Layout) -> Iterator[tuple[int, ...]]:
    rest = tuple(shape)
    for entry in layout:
        sizes = rest[:1] if entry is None else _true_sizes(entry)
        taken, rest = rest[: len(sizes)], rest[len(sizes) :]
        yield taken if taken == (1,) else sizes
    yield rest


class _Sides(NamedTuple):
    """Those of a call's tensors, and by index those of its results."""

    inputs: list[Side]
    results: dict[int, Side]


def _forward_sides(call: Call, padding: Padding) -> _Sides:
    named = zip(call.tensor_names, input_layouts(call, padding), strict=True)
    inputs = [Side(layout, padding.fills.get(name, 0)) for name, layout in named]
    results = {index: Side(layout) for index, layout in enumerate(call.result_layouts(padding))}
    return _Sides(inputs, results)


def _pullback_sides(of: _Sides, used: Sequence[int], saved_fills: dict[int, float]) -> _Sides:
    """A pullback takes the inputs, the saved results and the gradients of the `used` results."""
    saved = [of.results.get(i, Side())._replace(fill=fill) for i, fill in saved_fills.items()]
    grads = [of.results.get(index, Side()) for index in used]
    # A gradient has its tensor's layout, but the gradient of that is padded with zeros.
    gradients = {index: Side(side.layout) for index, side in enumerate(of.inputs)}
    return _Sides([*of.inputs, *saved, *grads], gradients)


class Buckets:
    """The padded lengths of one call, and the `Side` of each of its tensors and results."""

    def __init__(self, call: Call, padding: Padding, lengths: dict[Varying, int]) -> None:
        saved = call.saved_results if call.uses_saved else {}
        saved_fills = {index: padding.fills.get(name, 0) for index, name in saved.items()}
        sides = _forward_sides(call, padding)
        for used, _ in call.pullbacks:
            sides = _pullback_sides(sides, used, saved_fills)
        self.lengths = lengths
        self.inputs, self.results = sides

    def pad(self, tensor: Tensor, side: Side) -> Tensor:
        if not side.layout:
            return tensor
        parts = parts_of(tensor.shape, side.layout)
        assert parts is not None
        true, padded, merged = self._shapes(parts)
        if true == padded:
            return tensor.reshape(merged)
        result = tensor.new_full(padded, side.fill)
        result[tuple(map(slice, true))] = tensor.reshape(true)
        return result.view(merged)

    def cut(self, index: int, result: Tensor) -> Tensor:
        return self.cut_back(result, self.results.get(index, Side()))

    def cut_back(self, result: Tensor, side: Side) -> Tensor:
        parts, rest = [], tuple(result.shape)
        for entry in side.layout:
            if entry is not None and not _true_sizes(entry):
                continue
            taken, rest = rest[:1], rest[1:]
            if entry is None or (taken == (1,) and self.lengths[_as_flat(entry).varying] > 1):
                parts.append(_Part(taken))
            else:
                parts.append(_Part(_true_sizes(entry), _as_flat(entry)))
        parts.append(_Part(rest))
        true, padded, _ = self._shapes(parts)
        if true != padded:  # A copy, so that the padding is neither kept alive nor saved.
            kept = result.view(padded)[tuple(map(slice, true))]
            result = kept.clone(memory_format=torch.contiguous_format)
        return result.view([size for part in parts for size in part.sizes])

    def _shapes(self, parts: list[_Part]) -> tuple[list[int], list[int], list[int]]:
        """With three axes for each part that varies, true and padded, and with one, padded."""
        true: list[int] = []
        padded: list[int] = []
        merged: list[int] = []
        for sizes, flat in parts:
            if flat is None:
                true, padded, merged = [*true, *sizes], [*padded, *sizes], [*merged, *sizes]
                continue
            length = self.lengths[flat.varying]
            true += [flat.outer, math.prod(flat.varying.sizes), flat.inner]
            padded += [flat.outer, length, flat.inner]
            merged.append(flat.outer * length * flat.inner)
        return true, padded, merged


def choose(call: Call, padding: Padding, tensors: Sequence[Tensor]) -> Buckets | None:
    """None if the call is to run as it is. A backward pass gets its forward pass's answer."""
    varying: dict[Varying, None] = {}
    fixed = []
    for tensor, layout in zip(tensors, input_layouts(call, padding), strict=False):
        parts = parts_of(tensor.shape, layout)
        if parts is None or tensor.numel() == 0:
            return None
        varying |= dict.fromkeys(part.padded.varying for part in parts if part.padded)
        fixed.append((tensor.dtype, *(None if part.padded else part.sizes for part in parts)))
    lengths, is_padded = {}, False
    for position, axis in enumerate(varying):
        exact, sizes = _exact[call.name, position, *fixed], tuple(axis.sizes)
        if sizes not in exact and len(exact) < _EXACT_SIZES:
            exact.append(sizes)
        lengths[axis] = math.prod(sizes)
        if sizes not in exact:
            least = min(axis.least, _FEW) if lengths[axis] <= _FEW else axis.least
            lengths[axis] = max(least, next_power_of_two(lengths[axis]))
            is_padded = True
    return Buckets(call, padding, lengths) if is_padded else None
