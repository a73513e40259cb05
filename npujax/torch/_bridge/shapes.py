"""The shapes and dtypes of a `Call`'s results, for `torch.compile` and for the memory's budget."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import torch
from torch import Tensor

from npujax._ascend.common import card
from npujax._ascend.common.padding import Padding
from npujax.torch import _private
from npujax.torch._bridge import buckets, in_jax, programs
from npujax.torch._bridge.call import Call, parse


class Kind(NamedTuple):
    """All that the sizes of a call's results need of a tensor."""

    shape: Sequence[int]
    dtype: torch.dtype


def fake_results(text: str, tensors: list[Tensor], stream: Tensor | None) -> list[Tensor]:
    return empty_results(
        text, tensors, stream, lambda s, dtype: tensors[0].new_empty(s, dtype=dtype)
    )


def empty_results(
    text: str,
    tensors: list[Tensor],
    stream: Tensor | None,
    new: Callable[[Sequence[int], torch.dtype], Tensor],
) -> list[Tensor]:
    """`new` makes each that is on the device, from its shape and dtype."""
    call = parse(text)
    if call.pullbacks:
        used, wanted = call.pullbacks[-1]
        count = len(call.tensor_names) if call.uses_saved else len(tensors) - len(used)
        return [
            new(t.shape, t.dtype) if i in wanted else _none() for i, t in enumerate(tensors[:count])
        ]

    if stream is not None:
        call = call._replace(constants={**call.constants, "seed": card.DrawnSeed(0)})
    layouts = dict(enumerate(call.result_layouts(_varying_axes(call, tensors))))
    examples = _examples(tensors)
    with in_jax.card_errors():
        results = _outline(programs.Static(call, repr(call)), examples)

    def fake(index: int, result: Any) -> Tensor:
        if result is None:
            return _none()
        if result.shape == () and result.dtype == "int64":
            return torch.zeros((), dtype=torch.int64, device="cpu")
        shape = buckets.result_shape(result.shape, layouts.get(index, ()))
        return new(shape, getattr(torch, result.dtype.name))

    return [fake(index, result) for index, result in enumerate(results)]


def result_bytes(call: Call, kinds: Iterable[Kind]) -> int:
    """It is 0 for a call that is wrong, since running it will say how."""
    if "seed" in call.constants:  # Each call has another, on which no size depends.
        call = call._replace(constants={**call.constants, "seed": 1, "offset": 0})
    examples = _examples(kinds)
    try:
        results = _outline(programs.Static(call, repr(call)), examples)
    except (TypeError, ValueError, IndexError, NotImplementedError):
        return 0
    return sum(r.size * r.dtype.itemsize for r in jax.tree.leaves(results) if r.ndim > 0)


def _examples(tensors: Iterable[Tensor | Kind]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(
        jax.ShapeDtypeStruct(tuple(map(_private.dynamo.example_size, t.shape)), card.dtype_name(t))
        for t in tensors
    )


@lru_cache(1024)
def _outline(static: programs.Static, examples: tuple[Any, ...]) -> tuple[Any, ...]:
    with jax.enable_x64():
        return jax.eval_shape(partial(programs.run, static.call), examples)


def _varying_axes(call: Call, tensors: list[Tensor]) -> Padding:
    """The axes that may be padded stay symbolic. This ties the graph to the size of each other."""
    padding = call.padding(tensors)
    layouts = buckets.input_layouts(call, padding or Padding({}, {}))
    all_parts = [
        buckets.parts_of(t.shape, layout) for t, layout in zip(tensors, layouts, strict=True)
    ]
    if padding is None or None in all_parts:
        padding, fixed = Padding({}, {}), [size for tensor in tensors for size in tensor.shape]
    else:
        parts = [part for parts in all_parts for part in parts or ()]
        fixed = [size for part in parts if not part.padded for size in part.sizes]
    for size in fixed:
        int(size)
    return padding


def _none() -> Tensor:
    return torch.empty(0, dtype=torch.int64, device="cpu")
