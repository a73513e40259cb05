"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch.nn.functional as F
import torch_npu

from tests.stand_in.tensors import ids, npu, rand

LABELS = torch.tensor([3, 0, 2])


def entropy(target=LABELS, **options):
    return torch_npu.npu_cross_entropy_loss(npu(3, 5).requires_grad_(), target.npu(), **options)


LIKE_PYTORCH = {
    "cross_entropy": (
        lambda x: torch_npu.npu_cross_entropy_loss(x, LABELS.npu()),
        lambda x: F.cross_entropy(x, LABELS)[None],
        [(3, 5)],
    ),
}
PADDED = {
    "mean loss": lambda n: ("npu_cross_entropy_loss", [rand(n, 8), ids(8, n)], {}),
    "each loss": lambda n: ("npu_cross_entropy_loss", [rand(n, 8), ids(8, n), None, "none", 3], {}),
}
REFUSED = [
    ("target dtype", lambda: entropy(LABELS.int())),
    ("but got -100", lambda: entropy(torch.tensor([0, -100, 1]))),
    ("label_smoothing must be 0", lambda: entropy(label_smoothing=0.1)),
    ("no weight", lambda: entropy(weight=npu(5))),
    ("no ignore_index", lambda: entropy(ignore_index=0)),
]
OUT_OF_SCOPE = [
    ("return_zloss", lambda: entropy(return_zloss=True)),
]
