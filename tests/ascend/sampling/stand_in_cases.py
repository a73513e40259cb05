"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch

from tests.stand_in.tensors import ids, npu


def top_k_top_p(n):
    return "npu_top_k_top_p", [npu(n, 8), torch.rand(n).npu(), 1 + ids(8, n).int()], {}


PADDED = {"top_k_top_p": top_k_top_p}
