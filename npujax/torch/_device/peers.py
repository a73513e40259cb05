"""Copies between devices, which `nn.DataParallel` and `torch.nn.parallel.comm` make."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npujax.torch import _private


def register() -> None:
    _private.device.supply_copies_between_devices(
        broadcast=_broadcast,
        broadcast_coalesced=_broadcast_coalesced,
        scatter=_scatter,
        gather=_gather,
    )


def _on(index: int, tensor: Tensor) -> Tensor:
    return tensor.to("cpu" if index == -1 else torch.device("npu", index))


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [_on(index, tensor) for index in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    return [[_on(index, tensor) for tensor in tensors] for index in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return [_on(index, chunk).contiguous() for index, chunk in zip(devices, chunks, strict=False)]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat([_on(destination, tensor) for tensor in tensors], dim)
