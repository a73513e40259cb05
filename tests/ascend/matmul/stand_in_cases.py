"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import BF16, HALF, npu, rand

TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices,"


def two_groups(x, weight, rows, group_type):
    ends = torch.tensor([2, rows]).npu()
    options = {"group_list": ends, "group_type": group_type, "split_item": 2}
    return "npu_grouped_matmul", [[x.detach()], [weight.detach()]], options


def grouped(**changes):
    arguments = {"x": [npu(3, 4)], "weight": [npu(2, 4, 5)], "split_item": 2, "group_type": 0}
    return torch_npu.npu_grouped_matmul(
        **arguments | {"group_list": torch.tensor([1, 3]).npu()} | changes
    )


PADDED = {
    "matmul_add": lambda n: (
        "_npu_matmul_add_fp32",
        [npu(n, 2, dtype=HALF), npu(n, 3, dtype=HALF), npu(2, 3)],
        {},
    ),
    "linear": lambda n: ("npu_linear", [rand(n, 8), rand(3, 8), rand(3)], {}),
    "linear_backward": lambda n: ("npu_linear_backward", [rand(n, 3), rand(n, 8), rand(3, 8)], {}),
    "grouped rows": lambda n: two_groups(rand(n, 8), rand(2, 8, 3), n, 0),
    "grouped rows, with some left over": lambda n: two_groups(rand(n, 8), rand(2, 8, 3), n - 1, 0),
    "grouped sums": lambda n: two_groups(rand(n, 8).T, rand(n, 3), n, 2),
}


REFUSED = [
    ("input dim must be 2", lambda: torch_npu.npu_linear(npu(1, 2, 3), npu(4, 3))),
    ("input dtype must be", lambda: torch_npu.npu_linear(*[npu(2, 2).int()] * 2)),
    ("weight dtype must be", lambda: torch_npu.npu_linear(npu(2, 2), npu(2, 2).double())),
    (f"{TWO_DEVICES} npu:0 and npu:1!", lambda: torch_npu.npu_linear(npu(2, 2), npu(2, 2).npu(1))),
    ("group_list dtype", lambda: grouped(group_list=torch.tensor([1, 3]).int().npu())),
    ("at most the 3 rows", lambda: grouped(group_list=torch.tensor([1, 4]).npu())),
    (
        "1024 groups",
        lambda: grouped(weight=[npu(1025, 4, 5)], group_list=torch.full((1025,), 3).npu()),
    ),
    ("128 tensors", lambda: grouped(weight=[npu(4, 5)] * 129)),
    ("bias dtype", lambda: grouped(bias=[npu(2, 5, dtype=BF16)])),
    ("Requires manual passing group_type", lambda: grouped(group_type=None)),
    ("empty list", lambda: grouped(x=[], weight=[], group_list=None)),
]


OUT_OF_SCOPE = [
    ("needs npu tensors", lambda: torch_npu.npu_linear(torch.ones(2, 2), torch.ones(2, 2))),
    ("group_list", lambda: grouped(group_list=[1, 3])),
    ("Python list as group_list", lambda: grouped(group_list=[1, 3], group_type=None)),
    ("x of int8", lambda: grouped(x=[npu(3, 4).char()])),
    ("output_dtype", lambda: grouped(output_dtype=HALF)),
    ("x_dtype", lambda: grouped(x_dtype=torch.int8)),
]
