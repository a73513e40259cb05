import numpy as np

from npujax import compat, reference
from tests.case import Case
from tests.helpers import f64

GRAD = {"grad": "t,5"}
SHARED = {"lr": 2, "beta1": 0.5, "beta2": 0.75, "epsilon": 1}
POWERS = {**SHARED, "beta1_power": 0.25, "beta2_power": 0.125}
ADAM_W = {**POWERS, "weight_decay": 0.375}
BERT = {**SHARED, "weight_decay": 0.375, "global_grad_norm": 3, "step_size": 4}
CLIPS = {"max_grad_norm": 1}  # The functional form takes no other positive number.


def adam(out, use_locking, **arguments):
    return reference.apply_adam(*out, **arguments)


def adam_w(out, max_grad_norm, amsgrad, **arguments):
    var, m, v = reference.apply_adam_w(*out, **arguments)
    if amsgrad:
        beta1, beta2 = arguments["beta1"], arguments["beta2"]
        power1, power2 = arguments["beta1_power"], arguments["beta2_power"]
        root = np.sqrt(np.maximum(f64(max_grad_norm), v) / (1 - power2 * beta2))
        step = arguments["lr"] * m / (1 - power1 * beta1) / (root + arguments["epsilon"])
        var = f64(out[0]) * (1 - arguments["lr"] * arguments["weight_decay"]) - step
    return var, m, v


def bert(out, adam_mode, **arguments):
    return reference.bert_apply_adam(*out, **arguments, adam_mode=1 if adam_mode else 0)


ASCEND = [
    Case(compat.npu_apply_adam, adam, GRAD, POWERS, {"use_locking": False, "use_nesterov": True}),
    Case(
        compat.npu_apply_adam_w,
        adam_w,
        {**GRAD, "max_grad_norm": "t,5"},
        ADAM_W,
        {"amsgrad": True, "maximize": False},
        positive=("max_grad_norm",),
    ),
    Case(compat.npu_bert_apply_adam, bert, GRAD, BERT | CLIPS),
]
