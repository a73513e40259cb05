"""The fused cells that PyTorch's LSTM and GRU call on every device but the CPU."""

import torch
from torch import Tensor


def register(aten: torch.library.Library) -> None:
    # Above autograd, which then differentiates the formulas and needs no workspace.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        aten.impl("_thnn_fused_gru_cell", _gru_cell, key)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, keep, new, emit = (_biased(x, x_bias) + _biased(h, h_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_keep, x_new = _biased(x, x_bias).chunk(3, 1)
    h_reset, h_keep, h_new = _biased(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), state.new_empty(0)
