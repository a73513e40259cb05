"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import BF16, HALF, npu


def ints(*values):
    return torch.tensor(values, dtype=torch.int32).npu()


def delta_rule(n):
    arrays = [npu(n, 2, 4, dtype=BF16, seed=seed) / 4 for seed in range(3)]
    state, beta = npu(2, 2, 4, 4, dtype=BF16), npu(n, 2, dtype=BF16).sigmoid()
    options = {"initial_state": state, "beta": beta, "g": -npu(n, 2).abs(), "scale": 0.5}
    return "npu_chunk_gated_delta_rule", arrays, options | {"actual_seq_lengths": ints(2, n - 2)}


def convolution(n):
    return [npu(n, 2, 4, dtype=HALF), npu(3, 4, dtype=HALF, seed=1)], {"mask": npu(2, n) > -1}


def masked(n):
    arrays, options = convolution(n)
    return "npu_masked_causal_conv1d", [array.requires_grad_() for array in arrays], options


def masked_backward(n):
    arrays, options = convolution(n)
    return "npu_masked_causal_conv1d_backward", [npu(n, 2, 4, dtype=HALF, seed=2), *arrays], options


def nine_tokens():
    x, where = npu(9, 1, 2, dtype=BF16), {"ssm_state_indices": ints(*range(9)), "scale": 1.0}
    pool = npu(9, 1, 2, 2, dtype=BF16)
    torch_npu.npu_recurrent_gated_delta_rule(x, x, x, pool, actual_seq_lengths=ints(9), **where)


def more_tokens_than_rows():
    name, arrays, options = delta_rule(5)
    getattr(torch_npu, name)(*arrays, **options | {"actual_seq_lengths": ints(2, 4)})


PADDED = {"delta_rule": delta_rule, "masked_conv": masked, "masked_conv_backward": masked_backward}
REFUSED = [
    ("actual_seq_lengths must be from 1 to 8", nine_tokens),
    ("must total at most the 5 rows", more_tokens_than_rows),
    (
        "weight must have 3 taps",
        lambda: torch_npu.npu_masked_causal_conv1d(npu(2, 1, 4).half(), npu(4, 4).half()),
    ),
]
