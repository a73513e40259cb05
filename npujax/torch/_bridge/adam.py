"""Adam's step on `npu` tensors, for the fused optimizers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from npujax._ascend.adam import step_in_place
from npujax._cpu import native
from npujax._dispatch import switch
from npujax._ops.adam.passes import step_each_kernel
from npujax._ops.adam.rule import Rule
from npujax.torch import _signals
from npujax.torch._bridge import in_jax
from npujax.torch._device import devices, memory, queues

_STATE = "var", "m", "v", "v_max"
_KERNEL_DTYPES = {
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(jnp.bfloat16),
}


class Batch(NamedTuple):
    """Parameters that step by one rule.

    Each of `states` is a parameter, its two moments and, for AMSGrad, the second's maximum.
    """

    rule: Rule
    states: list[list[Any]]


@torch.compiler.disable
def run(batches: Sequence[Batch]) -> None:
    """If any step is refused, none is taken."""
    _signals.uninterrupted(_check_and_step, batches)


def _check_and_step(batches: Sequence[Batch]) -> None:
    with in_jax.computing():
        for batch in batches:
            for state in batch.states:
                _check(*state, state[0].grad)
        for batch in batches:
            _step_now_or_later(batch)
            torch.autograd.graph.increment_version([t for state in batch.states for t in state])


def _step_now_or_later(batch: Batch) -> None:
    rows = [(state[0].grad, *state) for state in batch.states]
    index = rows[0][0].device.index if rows else 0
    if not queues.defers(index):
        _step(batch.rule, rows)
        return

    # The batch and the tensors themselves would keep a graph's pool from reusing their memory.
    rule, weak_rows = batch.rule, [tuple(map(memory.weak_reference, row)) for row in rows]

    def step() -> None:
        with in_jax.computing():
            _step(rule, weak_rows)

    queues.submit(queues.current(index), queues.Step("a fused optimizer", step))


def _step(rule: Rule, rows: Sequence[Sequence[Tensor]]) -> None:
    """Each row is a gradient and then a state."""
    # The kernel gets a table of addresses, since a call from Python for each tensor is too slow.
    instruction_set = switch.current().instruction_set
    tables = defaultdict(list)
    for tensors in rows:
        row = _row(*tensors) if instruction_set else None
        if row:
            tables[_KERNEL_DTYPES[tensors[0].dtype]].append(row)
        else:
            grad, *arrays = (in_jax.array_of(memory.on_host(t)) for t in tensors)
            step_in_place(dict(zip(_STATE, arrays, strict=False)), grad, rule)
    for dtype, table in tables.items():
        assert instruction_set
        step_each_kernel(native.run_on_host(instruction_set), table, dtype, rule)


def _row(*tensors: Tensor) -> list[int] | None:
    """One of `step_each_kernel`'s table, or None if that cannot step these tensors."""
    dtype = tensors[0].dtype
    if dtype not in _KERNEL_DTYPES:
        return None
    for tensor in tensors:
        if tensor.dtype != dtype or not tensor.is_contiguous() or tensor.is_neg():
            return None
    addresses = [tensor.data_ptr() for tensor in tensors]
    if not all(addresses):  # An empty tensor has none.
        return None
    absent = [0] * (1 + len(_STATE) - len(addresses))
    return [tensors[0].numel(), *addresses, *absent]


def _check(*tensors: Tensor) -> None:
    param = tensors[0]
    device = devices.common([tensor.device for tensor in tensors])
    if device.type != "npu":
        raise RuntimeError(f"a fused optimizer needs parameters on npu, but got one on {device}")
    if type(param) not in (Tensor, torch.nn.Parameter) or not param.is_floating_point():
        kind = f"{type(param).__name__} of {param.dtype}"
        raise RuntimeError(f"a fused optimizer needs plain float parameters, but got a {kind}")
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"a parameter, its state and its gradient differ in shape: {shapes}")
