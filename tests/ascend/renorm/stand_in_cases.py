"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch

from tests.stand_in.tensors import npu

IDS = torch.tensor([0]).npu()


REFUSED = [
    ("input dim must be 2", lambda: torch.embedding_renorm_(npu(3), IDS, 1, 2)),
    ("indices dtype must be INT32", lambda: torch.embedding_renorm_(npu(2, 3), IDS.short(), 1, 2)),
    ("at least two devices", lambda: torch.embedding_renorm_(npu(2, 3), IDS.cpu(), 1, 2)),
]
