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
    "gating": (
        lambda x: torch_npu.npu_moe_gating_top_k(x, 2, out_flag=True),
        lambda x: x.softmax(-1).topk(2).values,
        [(3, 5)],
    ),
}


PADDED = {
    "routing": lambda n: (
        "npu_moe_init_routing_v2",
        [rand(n, 4).detach(), ids(4, n, 2).int()],
        {"scale": rand(n).detach(), "active_num": 2 * n, "active_expert_range": [1, 4]}
        | {"expert_num": 4, "expert_tokens_num_flag": True},
    ),
    "permute": lambda n: ("npu_moe_token_permute", [rand(n, 8), ids(4, n, 3), 3 * n], {}),
    "unpermute": lambda n: (
        "npu_moe_token_unpermute",
        [rand(3 * n, 8), torch.randperm(3 * n).npu(), rand(n, 3), False, (n, 8)],
        {},
    ),
    "gating": lambda n: ("npu_moe_gating_top_k", [rand(n, 8), 2], {"out_flag": True}),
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
    ("E must be at most 2048", lambda: torch_npu.npu_moe_gating_top_k(npu(1, 2049), 1)),
]
OUT_OF_SCOPE = [
    ("tid2eid", lambda: torch_npu.npu_moe_gating_top_k(npu(1, 2), 1, tid2eid=ids(2, 2)))
]
