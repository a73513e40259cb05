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


class Policy:
    """Chooses the length to which an axis is padded.

    Args:
        exact_sizes: An axis's first sizes get programs of their own, so that a run at a fixed
            length pads nothing. It takes two, since a model gives its queries and its keys to the
            same operators.
        pads_to_least: Whether the short lengths share one program, at the axis's `least`.
    """

    def __init__(self, exact_sizes: int = 2, pads_to_least: bool = True) -> None:
        self._exact_sizes, self._pads_to_least = exact_sizes, pads_to_least
        self._exact: defaultdict[Any, list[tuple[int, ...]]] = defaultdict(list)

    def length_for(self, axis: Varying, place: Any) -> int | None:
        """None if it keeps its sizes. `place` tells this axis from those of other calls."""
        exact, sizes = self._exact[place], tuple(axis.sizes)
        if sizes not in exact and len(exact) < self._exact_sizes:
            exact.append(sizes)
        if sizes in exact:
            return None
        length = next_power_of_two(math.prod(sizes))
        return max(length, axis.least) if self._pads_to_least else length


policy = Policy()


def pad_for_a_server() -> None:
    """Its lengths change from the start, and most of its calls have only a few tokens."""
    global policy
    policy = Policy(exact_sizes=0, pads_to_least=False)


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


class _Shapes(NamedTuple):
    """A tensor's shapes. The middle two have three axes for each part that varies."""

    given: list[int]  # As the caller has it.
    true: list[int]
    padded: list[int]
    merged: list[int]  # As the padded call has it.


class Buckets:
    """Pads the tensors of every call with the shapes of one, and cuts its results back."""

    def __init__(
        self, call: Call, padding: Padding, lengths: dict[Varying, int], tensors: Sequence[Tensor]
    ) -> None:
        saved = call.saved_results if call.uses_saved else {}
        saved_fills = {index: padding.fills.get(name, 0) for index, name in saved.items()}
        sides = _forward_sides(call, padding)
        for used, _ in call.pullbacks:
            sides = _pullback_sides(sides, used, saved_fills)
        self._lengths, self._sides = lengths, sides
        self._inputs = list(map(self._of_input, tensors, sides.inputs))
        self._results: dict[Any, _Shapes] = {}  # By their indices and padded shapes.

    def changes_a_shape(self) -> bool:
        return any(shapes.given != shapes.merged for shapes in self._inputs)

    def padded_shapes(self) -> list[list[int]]:
        return [shapes.merged for shapes in self._inputs]

    def pad(self, index: int, tensor: Tensor) -> Tensor:
        given, true, padded, merged = self._inputs[index]
        if true == padded:
            return tensor if given == merged else tensor.reshape(merged)
        result = tensor.new_full(padded, self._sides.inputs[index].fill)
        result[tuple(map(slice, true))] = tensor.reshape(true)
        return result.view(merged)

    def unpad(self, index: int, tensor: Tensor) -> Tensor:
        """The reverse of `pad`."""
        return _cut(tensor, self._inputs[index])

    def cut(self, index: int, result: Tensor) -> Tensor:
        key = index, result.shape
        if key not in self._results:
            self._results[key] = self._of_result(result, self._sides.results.get(index, Side()))
        return _cut(result, self._results[key])

    def _of_input(self, tensor: Tensor, side: Side) -> _Shapes:
        parts = parts_of(tensor.shape, side.layout)
        assert parts is not None
        return self._shapes(parts)

    def _of_result(self, result: Tensor, side: Side) -> _Shapes:
        parts, rest = [], tuple(result.shape)
        for entry in side.layout:
            if entry is not None and not _true_sizes(entry):
                continue
            taken, rest = rest[:1], rest[1:]
            if entry is None or (taken == (1,) and self._lengths[_as_flat(entry).varying] > 1):
                parts.append(_Part(taken))
            else:
                parts.append(_Part(_true_sizes(entry), _as_flat(entry)))
        return self._shapes([*parts, _Part(rest)])

    def _shapes(self, parts: list[_Part]) -> _Shapes:
        shapes = _Shapes([], [], [], [])
        for sizes, flat in parts:
            if flat is None:
                for shape in shapes:
                    shape.extend(sizes)
                continue
            length = self._lengths[flat.varying]
            shapes.given.extend(sizes)
            shapes.true.extend([flat.outer, math.prod(flat.varying.sizes), flat.inner])
            shapes.padded.extend([flat.outer, length, flat.inner])
            shapes.merged.append(flat.outer * length * flat.inner)
        return shapes


def _cut(tensor: Tensor, shapes: _Shapes) -> Tensor:
    if shapes.true != shapes.padded:  # A copy, so that the padding is neither kept alive nor saved.
        kept = tensor.view(shapes.padded)[tuple(map(slice, shapes.true))]
        tensor = kept.clone(memory_format=torch.contiguous_format)
    return tensor.view(shapes.given)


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
    chosen = {
        axis: policy.length_for(axis, place=(call.name, position, *fixed))
        for position, axis in enumerate(varying)
    }
    if not any(chosen.values()):
        return None
    lengths = {axis: length or math.prod(axis.sizes) for axis, length in chosen.items()}
    buckets = Buckets(call, padding, lengths, tensors)
    return buckets if buckets.changes_a_shape() or padding.changes else None
