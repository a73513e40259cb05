"""The family's rows of the table of example calls."""

from functools import partial

from npujax._core.calls import TOKENS, Call, Size
from npujax._ops.adam.api import apply_adam, apply_adam_w, bert_apply_adam


def calls(size: Size) -> list[Call]:
    shapes = dict.fromkeys(["var", "m", "v", "grad"], (TOKENS, size.width))
    shared = {"lr": 2, "beta1": 0.5, "beta2": 0.75, "epsilon": 1}
    powers = shared | {"beta1_power": 0.25, "beta2_power": 0.125}
    bert = shared | {"weight_decay": 0.375, "global_grad_norm": 3, "step_size": 4}
    step = partial(Call, positive=["v"], updates=True)
    return [
        step(apply_adam, shapes, powers),
        step(apply_adam_w, shapes, powers | {"weight_decay": 0.375}),
        step(bert_apply_adam, shapes, bert, {"max_grad_norm": 1}),
    ]
