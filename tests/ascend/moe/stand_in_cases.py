"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import ids, npu, rand

POSITIONS = torch.tensor([4, 0, 2, 5, 1, 3])


LIKE_PYTORCH = {
    "permute": (
        lambda x: torch_npu.npu_moe_token_permute(
            x, torch.tensor([[2, 0], [1, 2], [0, 1]]).npu(), -1
        ),
        lambda x: x[[0, 2, 1, 2, 0]],
        [(3, 4)],
    ),
    "unpermute": (
        lambda x, probs: torch_npu.npu_moe_token_unpermute(
            x, POSITIONS.npu(), probs, False, (3, 4)
        ),
        lambda x, probs: (x[POSITIONS].view(3, 2, 4) * probs[..., None]).sum(1),
        [(6, 4), (3, 2)],
    ),
}
PADDED = {
    "permute": lambda n: ("npu_moe_token_permute", [rand(n, 8), ids(4, n, 3), 3 * n], {}),
    "unpermute": lambda n: (
        "npu_moe_token_unpermute",
        [rand(3 * n, 8), torch.randperm(3 * n).npu(), rand(n, 3), False, (n, 8)],
        {},
    ),
}
REFUSED = [
    (
        "indices dtype",
        lambda: torch_npu.npu_moe_token_permute(npu(3, 2), POSITIONS[:3].short().npu()),
    ),
    (
        "at most 512",
        lambda: torch_npu.npu_moe_token_permute(npu(1, 2), torch.zeros(1, 513).int().npu()),
    ),
]
