"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

from functools import partial

import torch
import torch.nn.functional as F
import torch_npu

from tests.stand_in.tensors import npu, rand

LIKE_PYTORCH = {
    "swiglu": (
        lambda x: torch_npu.npu_swiglu(x.T, 0),
        lambda x: F.silu(x.T[:2]) * x.T[2:],
        [(3, 4)],
    ),
    "geglu": (lambda x: torch_npu.npu_geglu(x, 0, 0), lambda x: x[:2] * F.gelu(x[2:]), [(4, 3)]),
    "gelu": (
        partial(torch_npu.npu_gelu, approximate="tanh"),
        partial(F.gelu, approximate="tanh"),
        [(5,)],
    ),
    "fast_gelu": (torch_npu.fast_gelu, lambda x: x * torch.sigmoid(1.702 * x), [(5,)]),
}
PADDED = {
    "clipped_swiglu": lambda n: ("npu_clipped_swiglu", [rand(n, 8).detach()], {}),
    "swiglu": lambda n: ("npu_swiglu", [rand(2, n, 8)], {}),
    "geglu, first axis": lambda n: ("npu_geglu", [rand(8, 2, n), 0, 0], {}),
    "swiglu_backward": lambda n: ("npu_swiglu_backward", [rand(n, 2, 3), rand(n, 4, 3), 1], {}),
    "gelu": lambda n: ("npu_gelu", [rand(3, n)], {}),
    "gelu_backward": lambda n: ("npu_gelu_backward", [rand(3, n), rand(3, n)], {}),
    "npu_fast_gelu": lambda n: ("npu_fast_gelu", [rand(3, n)], {}),
    "fast_gelu": lambda n: ("fast_gelu", [rand(n, 2)], {}),
}
REFUSED = [
    ("self dtype", lambda: torch_npu.npu_gelu(npu(2).double())),
    ("must not be empty", lambda: torch_npu.npu_swiglu(npu(0, 2))),
    ("even length", lambda: torch_npu.npu_swiglu(npu(3))),
]
