"""What HCCL refuses of a collective."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from npujax.torch import _private, _settings, _warnings

# A card takes a transposed tensor in these arguments alone.
_MAY_BE_TRANSPOSED = {
    ("allgather_", "output_tensors"),
    ("allreduce_coalesced_", "tensors"),
    ("gather_", "output_tensors"),
    ("reduce_scatter_", "input_tensors"),
    ("scatter_", "input_tensors"),
    ("_reduce_scatter_base_", "output_tensor"),
}
_REDUCED = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
}
_REDUCED_AS_INT32 = {torch.bool, torch.uint8}
_REDUCED_ON_A_950 = {torch.float64, torch.uint64}
_MOVED = {
    *(*_REDUCED, *_REDUCED_AS_INT32, *_REDUCED_ON_A_950),
    *(torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2),
}


def check(collective: str, arguments: dict[str, Any]) -> None:
    """`collective` is the name of an operator of `torch.ops.c10d`."""
    dtypes = []
    for name, value in arguments.items():
        for tensor in _private.operators.tree_leaves(value):
            if isinstance(tensor, Tensor):
                _check_layout(tensor, (collective, name) in _MAY_BE_TRANSPOSED)
                dtypes.append(tensor.dtype)
    for dtype in dict.fromkeys(dtypes):
        if "reduce_op" in arguments:
            _check_reduction(dtype, arguments["reduce_op"].kind, "scatter" in collective)
        elif dtype not in _MOVED:
            _warnings.fails(f"Unsupported data type for HCCL: {dtype}")


def _check_layout(tensor: Tensor, may_be_transposed: bool) -> None:
    if tensor.device.type != "npu":
        raise RuntimeError(f"hccl needs every tensor on npu, but got one on {tensor.device}")
    if tensor.is_contiguous():
        return
    got = f"got shape {tuple(tensor.shape)} with strides {tensor.stride()}; use .contiguous()"
    outermost_first = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    has_gaps_or_overlaps = not tensor.permute(outermost_first).is_contiguous()
    if has_gaps_or_overlaps:
        raise RuntimeError(f"Tensors must be contiguous, but {got}")
    is_channels_last = tensor.ndim in (4, 5) and tensor.movedim(1, -1).is_contiguous()
    if not (may_be_transposed or is_channels_last):
        _warnings.fails(f"Tensors must be contiguous in this collective on a card, but {got}")


def _check_reduction(dtype: torch.dtype, kind: Any, scatters: bool) -> None:
    is_a_950 = _settings.current.chip == "950"
    unsupported = (
        f"Unsupported data type for an HCCL {'reduce-scatter' if scatters else 'reduction'}"
    )
    if dtype in _REDUCED_ON_A_950:
        if not is_a_950 and dtype == torch.float64:
            _warnings.differs(
                "only a 950 reduces float64; on this chip the cast before it gives float32"
            )
        elif not is_a_950:
            _warnings.fails(f"{unsupported}: {dtype} needs a 950")
    elif dtype not in _REDUCED and (scatters or dtype not in _REDUCED_AS_INT32):
        _warnings.fails(f"{unsupported}: {dtype}")

    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if kind in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR):
        _warnings.fails(f"Cannot use ReduceOp.{kind.name} with HCCL")
    elif kind == ReduceOp.AVG and is_integer and not is_a_950:
        _warnings.fails(f"ReduceOp.AVG on {dtype} needs a 950")
    elif kind == ReduceOp.PREMUL_SUM and is_integer:
        raise RuntimeError(f"ReduceOp.PREMUL_SUM needs floats, but got {dtype}")
