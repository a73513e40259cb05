"""Ascend's operators in a traced module. The stand-in has brought each down to a `Call`.

Its modules are imported where they are used, since they are there only if it is running.
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor

from npujax.torch._private import tracing
from npujax.torch._private.operators import OpOverload, name_of, tree_leaves
from npujax.torch._to_jax import numbers
from npujax.torch._to_jax.arrays import torch_dtype
from npujax.torch._to_jax.aten.draws import DRAWS
from npujax.torch._to_jax.aten.table import Out
from npujax.torch._to_jax.errors import RefusalError
from npujax.torch._to_jax.recorder import Recorder
from npujax.torch._to_jax.tape import Layout

NAMESPACE = "npujax"


def is_running() -> bool:
    return "npujax.torch._bridge.operators" in sys.modules


def defers(tensors: Sequence[Tensor]) -> bool:
    """Whether work on these cannot run now, since their stream is being captured or must wait."""
    indices = {tensor.device.index for tensor in tensors if tensor.device.type == "npu"}
    if not indices:
        return False
    from npujax.torch._device import queues

    return any(map(queues.defers, indices))


def on_host(tensor: Tensor) -> Tensor:
    """An `npu` tensor's memory is the CPU's already."""
    if tensor.device.type != "npu":
        return tensor
    from npujax.torch._device import memory

    return memory.on_host(tensor.detach())


def on_device(host: Tensor, device: torch.device) -> Tensor:
    if device.type != "npu":
        return host.to(device)
    from npujax.torch._device import memory

    return memory.on_device(host, device.index)


def copy_format(source: Tensor, target: Tensor) -> None:
    """What `npu_format_cast` gave it, if anything."""
    if source.device.type == "npu":
        formats = {k: v for k, v in vars(source.untyped_storage()).items() if k == "npu_format"}
        vars(target.untyped_storage()).update(formats)


def _is_operator(f: Any) -> bool:
    return str(getattr(f, "__module__", "")).endswith((".npu", ".atb"))


class NeedsNpuError(Exception):
    """A module on the CPU is Ascend's code, and is traced again as if it were on `npu`."""


def require_no_npu(f: Any, args: Any, kwargs: Any) -> None:
    """For a trace on the CPU. A module that moves its tensors by itself may go on."""
    kinds = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if _has_axes(leaf)}
    if kinds == {"cpu", "npu"} or (kinds == {"cpu"} and _is_operator(f)):
        raise NeedsNpuError


def is_given_traced_numbers(f: Any, args: Any, kwargs: Any) -> bool:
    """Whether `f` is one of Ascend's operators, whose schema would ask for a traced number."""
    if not is_running() or not _is_operator(f):
        return False
    from npujax.torch._bridge import operators

    as_numbers = tree_leaves(list(operators.number_arguments(f.__name__, args, kwargs).values()))
    return any(isinstance(leaf, (tracing.FakeTensor, *numbers.TRACED)) for leaf in as_numbers)


def call_with_tensors(f: Any, args: Any, kwargs: Any) -> Any:
    """The functions of `compat` take an array for a number, or for a list of lengths."""
    from npujax.torch._bridge import operators

    device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if _has_axes(leaf))

    def as_tensor(argument: Any) -> Any:
        leaves = tree_leaves(argument)
        if isinstance(argument, Tensor):
            return argument.detach().to(device)
        if not any(isinstance(leaf, (Tensor, *numbers.TRACED)) for leaf in leaves):
            return argument
        dtype = torch.float64 if isinstance(leaves[0], float | torch.SymFloat) else torch.int64
        return tracing.tensor_of_traced_numbers(argument, dtype=dtype, device=device)

    return operators.call_converting_numbers(f.__name__, args, kwargs, as_tensor)


def _has_axes(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def record(recorder: Recorder, op: OpOverload, *args: Any) -> Any:
    """One of the four operators of `_bridge/dispatch.py` and `_bridge/composed.py`."""
    return _RECORDERS[name_of(op)](recorder, *args)


def _traced(f: Any, tensors: Sequence[Tensor]) -> list[Any]:
    """An `Out` for each of `f`'s arrays, and its other results as they are."""
    results: list[Any] = []

    def keep(*arrays: jax.Array) -> None:
        results.extend(Out(r.shape, r.dtype) if hasattr(r, "dtype") else r for r in f(*arrays))

    try:
        with tracing.on_real_tensors(), jax.enable_x64():
            jax.eval_shape(keep, *(jax.ShapeDtypeStruct(*Layout.of(t).out) for t in tensors))
    except (TypeError, ValueError) as error:
        raise RefusalError(str(error)) from None
    return results


def _call(recorder: Recorder, text: str, tensors: list[Tensor], stream: Tensor | None) -> Any:
    from npujax.torch._bridge import programs
    from npujax.torch._bridge.call import parse

    call, tape, count = parse(text), recorder.tape, len(tensors)

    def run(*arrays: jax.Array) -> Sequence[Any]:
        drawn = dict(zip(("seed", "offset"), arrays[count], strict=True)) if arrays[count:] else {}
        return programs.run(call, arrays[:count], drawn)

    operands = tensors if stream is None else [*tensors, stream]
    results = _traced(run, operands)
    outs = [result if isinstance(result, Out) else None for result in results]
    if call.pullbacks:
        outs = [out and Layout.of(tensor).out for out, tensor in zip(outs, tensors, strict=False)]
    values = tape.apply(call.name, lambda outs, *arrays: run(*arrays), outs, *operands)

    def as_tensor(result: Any, out: Out | None, value: Any) -> Tensor:
        """As in `_bridge/compute.py`, what is no tensor travels on the CPU."""
        if out is None:
            value = tape.constant(np.array([] if result is None else result, np.int64))
        shape, dtype = value.out
        is_a_number = out is None or (shape == () and dtype == np.int64 and not call.pullbacks)
        device = "cpu" if is_a_number else tensors[0].device
        return recorder.holding(torch.empty(shape, dtype=torch_dtype(dtype), device=device), value)

    return list(map(as_tensor, results, outs, values))


def _update(recorder: Recorder, text: str, written: list[Tensor], others: list[Tensor]) -> None:
    from npujax.torch._bridge import programs
    from npujax.torch._bridge.call import parse

    call, count = parse(text), len(written)

    def run(*arrays: jax.Array) -> Sequence[Any]:
        return programs.update(call, arrays)[:count]

    _traced(run, [*written, *others])
    outs = [Layout.of(target).out for target in written]
    values = recorder.tape.apply(call.name, lambda outs, *a: run(*a), outs, *written, *others)
    for target, value in zip(written, values, strict=True):
        recorder.tape.write(target, value)


def _draw(recorder: Recorder, like: Tensor) -> Tensor:
    stream = like.new_empty(2)
    out, key = Layout.of(stream).out, recorder.next_key()
    return recorder.holding(stream, recorder.tape.apply("random", DRAWS["random"], out, key, None))


def _finish(recorder: Recorder, name: str, has_backward: bool, values: Any, inputs: Any) -> Any:
    with recorder:
        return [value.clone(memory_format=torch.contiguous_format) for value in values]


_RECORDERS: dict[str, Any] = {"call": _call, "update": _update, "draw": _draw, "finish": _finish}
