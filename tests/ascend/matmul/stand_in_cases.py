"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import npu, rand

TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices,"


PADDED = {
    "linear": lambda n: ("npu_linear", [rand(n, 8), rand(3, 8), rand(3)], {}),
    "linear_backward": lambda n: ("npu_linear_backward", [rand(n, 3), rand(n, 8), rand(3, 8)], {}),
}
REFUSED = [
    ("input dim must be 2", lambda: torch_npu.npu_linear(npu(1, 2, 3), npu(4, 3))),
    ("input dtype must be", lambda: torch_npu.npu_linear(*[npu(2, 2).int()] * 2)),
    ("weight dtype must be", lambda: torch_npu.npu_linear(npu(2, 2), npu(2, 2).double())),
    (f"{TWO_DEVICES} npu:0 and npu:1!", lambda: torch_npu.npu_linear(npu(2, 2), npu(2, 2).npu(1))),
]
OUT_OF_SCOPE = [
    ("needs npu tensors", lambda: torch_npu.npu_linear(torch.ones(2, 2), torch.ones(2, 2))),
]
