"""PyTorch's ordinary operators on `npu`. All but a few are the CPU's kernel: see `host.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npujax.torch import _callers, _private, _warnings
from npujax.torch._device import devices, memory
from npujax.torch._device.host import run_on_host
from npujax.torch._private.operators import OpOverload

_aten = torch.ops.aten


def register(aten: torch.library.Library, anything: torch.library.Library) -> None:
    special: dict[OpOverload, Callable[..., Any]] = {
        _aten.set_.default: lambda self: self.set_(self.new_empty(0)),
        _aten.set_.source_Storage_storage_offset: _set_storage,
        # Lets `p.data = p.npu()` move a parameter, which is what keeps shared weights tied.
        _aten._has_compatible_shallow_copy_type.default: _both_dense,
        _aten._to_copy.default: _to_copy,
        _aten.convolution.default: _convolution,
        _aten.histc.default: _histc,
        _aten.native_dropout.default: _dropout,
        _aten.record_stream.default: lambda self, stream: None,
    }
    own = {_aten.embedding_renorm_.default, *special}
    # Composite kernels are replaced too. Left alone they would take several trips through Python,
    # or ask for a kernel that only a real device has.
    composite = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    has_cpu_kernel = set(_private.operators.operators_with("CPU"))
    for op in set(_private.operators.operators_with("CPU", *composite)) - own:
        only_metadata = op.is_view or torch.Tag.inplace_view in op.tags
        if _draws_without_a_generator(op) and op not in has_cpu_kernel:
            continue  # Its composite kernel ends in an operator that can be given the device's.
        if not only_metadata or op is _aten.resize_.default:
            aten.impl(op, partial(run_on_host, op), "PrivateUse1")
        elif op in has_cpu_kernel:
            aten.impl(op, partial(_private.operators.call_cpu_kernel, op), "PrivateUse1")
    for op, kernel in special.items():
        aten.impl(op, kernel, "PrivateUse1")
    anything.fallback(run_on_host, "PrivateUse1")
    for layout in ("Sparse", "SparseCsr", "Quantized", "NestedTensor"):
        anything.fallback(memory.refuse_layout, f"{layout}PrivateUse1")


def _draws_without_a_generator(op: OpOverload) -> bool:
    names = [argument.name for argument in _private.operators.schema_of(op).arguments]
    return torch.Tag.nondeterministic_seeded in op.tags and "generator" not in names


def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the CPU's generator."""
    mask = torch.ones_like(input, dtype=torch.bool)
    if train is False:
        return input.clone(), mask
    mask.bernoulli_(1 - p)
    return input.mul(mask).mul_(0 if p == 1 else 1 / (1 - p)), mask


def _to_copy(self: Tensor, **options: Any) -> Tensor:
    stays_on_npu = self.device.type == "npu" and devices.is_npu(options.get("device") or "npu")
    casts_to_float64 = options.get("dtype") == torch.float64 and self.dtype != torch.float64
    # PyTorch's own code, such as a gradient scaler's, casts so and is content with float32.
    if stays_on_npu and casts_to_float64 and _callers.is_asked_by_the_program():
        _warnings.differs("a card has no float64, and this cast would give float32 there")
    return run_on_host(_aten._to_copy.default, self, **options)


def _convolution(*args: Any) -> Tensor:
    # `torch.jit.trace` does not record this operator, but the one that its composite kernel calls.
    run = _private.operators.call_cpu_kernel if torch.jit.is_tracing() else run_on_host
    return run(_aten.convolution.default, *args)


def _histc(self: Tensor, *bins_and_range: Any) -> Tensor:
    """Unlike the CPU, a card counts integers too. Frameworks count each expert's tokens so."""
    if self.is_floating_point():
        return run_on_host(_aten.histc.default, self, *bins_and_range)
    values = run_on_host(_aten._to_copy.default, self, dtype=torch.float64)
    return run_on_host(_aten.histc.default, values, *bins_and_range).to(self.dtype)


def _both_dense(self: Tensor, other: Tensor) -> bool:
    return all(t.layout == torch.strided and t.device.type in ("cpu", "npu") for t in (self, other))


def _set_storage(
    self: Tensor, source: torch.UntypedStorage, offset: int, size: Any, stride: Any = ()
) -> Tensor:
    devices.common([self.device, source.device])
    with _private.operators.inside_a_kernel():
        host = memory.on_host(self).set_(memory.host_storage(source), offset, size, stride)
        memory.follow(source, host.untyped_storage())
        return memory.lay_out(self, source, host)
