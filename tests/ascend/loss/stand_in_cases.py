"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch.nn.functional as F
import torch_npu

from tests.stand_in.tensors import ids, npu, rand

LABELS, WITH_PADDING = torch.tensor([3, 0, 2]), torch.tensor([3, -100, 2])
WEIGHT = torch.arange(1.0, 6.0)


def entropy(target=LABELS, **options):
    return torch_npu.npu_cross_entropy_loss(npu(3, 5).requires_grad_(), target.npu(), **options)


LIKE_PYTORCH = {
    "cross_entropy": (
        lambda x: torch_npu.npu_cross_entropy_loss(x, LABELS.npu()),
        lambda x: F.cross_entropy(x, LABELS)[None],
        [(3, 5)],
    ),
    "cross_entropy with -100, weights and smoothing": (
        lambda x: torch_npu.npu_cross_entropy_loss(
            x, WITH_PADDING.npu(), WEIGHT.npu(), label_smoothing=0.1
        ),
        lambda x: F.cross_entropy(x, WITH_PADDING, WEIGHT.to(x.dtype), label_smoothing=0.1)[None],
        [(3, 5)],
    ),
    "cross_entropy with an ignore_index": (
        lambda x: torch_npu.npu_cross_entropy_loss(x, LABELS.npu(), ignore_index=0),
        lambda x: F.cross_entropy(x, LABELS, ignore_index=0)[None],
        [(3, 5)],
    ),
}
PADDED = {
    "mean loss": lambda n: ("npu_cross_entropy_loss", [rand(n, 8), ids(8, n)], {}),
    "each loss": lambda n: ("npu_cross_entropy_loss", [rand(n, 8), ids(8, n), None, "none", 3], {}),
}
REFUSED = [
    ("target dtype", lambda: entropy(LABELS.int())),
    ("but got -100", lambda: entropy(WITH_PADDING, ignore_index=0)),
    ("but got 5", lambda: entropy(LABELS + 2)),
]
OUT_OF_SCOPE = [
    ("return_zloss", lambda: entropy(return_zloss=True)),
]
