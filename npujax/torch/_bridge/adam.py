"""Adam's step on `npu` tensors, for the fused optimizers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npujax._ops.adam.ascend import step_in_place
from npujax._ops.adam.rule import Rule
from npujax.torch._bridge import in_jax
from npujax.torch._device import devices, memory

_STATE = "var", "m", "v", "v_max"
# A parameter with its two moments and, for AMSGrad, the second's maximum; and the step's rule.
Step = tuple[list[Tensor], Rule]


@torch.compiler.disable
def run(steps: Sequence[Step]) -> None:
    """If any is refused, none is taken."""
    all_tensors: list[list[Any]] = [[*state, state[0].grad] for state, _ in steps]
    for tensors in all_tensors:
        _check(tensors)
    with in_jax.computing():
        for (state, rule), tensors in zip(steps, all_tensors, strict=True):
            *arrays, grad = (in_jax.array_of(memory.on_host(tensor)) for tensor in tensors)
            step_in_place(dict(zip(_STATE, arrays, strict=False)), grad, rule)
            torch.autograd.graph.increment_version(state)


def _check(tensors: list[Any]) -> None:
    param = tensors[0]
    device = devices.common(tensor.device for tensor in tensors)
    if device.type != "npu":
        raise RuntimeError(f"a fused optimizer needs parameters on npu, but got one on {device}")
    if type(param) not in (Tensor, torch.nn.Parameter) or not param.is_floating_point():
        kind = f"{type(param).__name__} of {param.dtype}"
        raise RuntimeError(f"a fused optimizer needs plain float parameters, but got a {kind}")
    if any(tensor.shape != param.shape for tensor in tensors):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
        raise RuntimeError(f"a parameter, its state and its gradient differ in shape: {shapes}")
