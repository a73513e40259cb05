"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import BF16, HALF, npu


def state(dtype=torch.float32):
    var, m, v = (npu(4, 6, dtype=dtype, seed=seed) for seed in range(3))
    return var, m, v.abs()


def bert(grad, **out):
    return torch_npu.npu_bert_apply_adam(0.2, 0.8, 0.9, 0.05, grad, 0.5, 3, 0.1, **out)


SHARED = {"lr": 0.2, "beta1": 0.8, "beta2": 0.9, "epsilon": 0.05}
POWERS = {**SHARED, "beta1_power": 0.5, "beta2_power": 0.7}
BERT = {**SHARED, "max_grad_norm": 0.5, "global_grad_norm": 3, "weight_decay": 0.1}
ADAMS = {
    "apply_adam": ({**POWERS, "use_nesterov": True}, {"use_locking": None}),
    "apply_adam_w": (
        {**POWERS, "weight_decay": 0.1, "maximize": True},
        {"max_grad_norm": None, "amsgrad": False},
    ),
    "bert_apply_adam": (BERT, {}),
}


REFUSED = [
    *(
        (f"npu_{name} is not implemented for Tensor", lambda f=f, k=k: f(grad=npu(2), **k))
        for name, (numbers, rest) in ADAMS.items()
        for f, k in [(getattr(torch_npu, f"npu_{name}"), numbers | rest)]
    ),
    ("var dtype must be FLOAT16 or FLOAT32", lambda: bert(npu(4, 6, dtype=BF16), out=state(BF16))),
    ("grad dtype must be FLOAT32", lambda: bert(npu(4, 6, dtype=HALF), out=state())),
    ("grad must have shape (4, 6)", lambda: bert(npu(6), out=state())),
    ("3 tensors (var, m, v), but got 2", lambda: bert(npu(4, 6), out=state()[:2])),
    ("share memory", lambda: bert(npu(4, 6), out=[npu(4, 6)] * 3)),
    ("at least two devices, npu:0 and cpu!", lambda: bert(torch.ones(4, 6), out=state())),
]
