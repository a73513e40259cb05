"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import HALF, npu, rand


def streams(dtype=HALF, lead=(3,)):
    x, h_out = npu(*lead, 4, 16, dtype=dtype), npu(*lead, 16, dtype=dtype)
    return {"x": x, "h_res": npu(*lead, 4, 4), "h_out": h_out, "h_post": npu(*lead, 4)}


def gates(n=4, width=16, dtype=HALF, lead=(3,), groups=3):
    rows = sum([n, n, n * n][:groups])
    x, phi = npu(*lead, n, width, dtype=dtype), npu(rows, n * width) / 8
    return {"x": x, "phi": phi, "alpha": npu(groups), "bias": npu(rows)}


def pre_backward(**changes):
    inputs = gates()
    h_in, h_post, h_res, inv_rms, h_mix, h_pre = torch_npu.npu_mhc_pre(**inputs, out_flag=1)
    del inputs["bias"]
    inputs |= {"grad_h_in": h_in, "grad_h_post": h_post, "grad_h_res": h_res}
    inputs |= {"inv_rms": inv_rms, "h_mix": h_mix, "h_pre": h_pre, "h_post": h_post}
    return lambda: torch_npu.npu_mhc_pre_backward(**inputs | changes)


def post(**changes):
    return lambda: torch_npu.npu_mhc_post(**streams() | changes)


def post_backward(**changes):
    return lambda: torch_npu.npu_mhc_post_backward(
        **{"grad_y": streams()["x"], **streams()} | changes
    )


def varying_streams(n):
    return rand(2, n, 4, 16, dtype=torch.half)


def mhc_pre(n, rows, groups):
    arrays = varying_streams(n), rand(rows, 64), rand(groups), rand(rows)
    return "npu_mhc_pre", arrays, {"norm_eps": 0, "out_flag": 1}


def mhc_post(n):
    return [varying_streams(n), rand(2, n, 4, 4), rand(2, n, 16, dtype=HALF), rand(2, n, 4)]


def mhc_pre_backward(n):
    _, (x, phi, alpha, bias), options = mhc_pre(n, 24, 3)
    x, phi, alpha = (tensor.detach() for tensor in (x, phi, alpha))
    h_in, h_post, h_res, *saved = torch_npu.npu_mhc_pre(x, phi, alpha, bias.detach(), **options)
    return "npu_mhc_pre_backward", [x, phi, alpha, h_in, h_post, h_res, *saved, h_post], {}


PADDED = {
    "mhc_pre": lambda n: mhc_pre(n, 24, 3),
    "mhc_pre without h_res": lambda n: mhc_pre(n, 8, 2),
    "mhc_pre_backward": mhc_pre_backward,
    "mhc_post": lambda n: ("npu_mhc_post", mhc_post(n), {}),
    "mhc_post_backward": lambda n: (
        "npu_mhc_post_backward",
        [varying_streams(n), *mhc_post(n)],
        {},
    ),
    "sinkhorn": lambda n: (
        "npu_mhc_sinkhorn",
        [rand(2, n, 4, 4)],
        {"eps": 1e-6 * n, "out_flag": 1},
    ),
}


REFUSED = [
    *(
        (message, make(**changes))
        for make in (post, post_backward)
        for message, changes in [
            ("x dtype must be FLOAT16 or BFLOAT16", streams(torch.float32)),
            ("x dim must be 3 or 4", streams(lead=())),
            ("x dim must be 3 or 4", streams(lead=(1, 1, 1))),
            ("h_post dtype must be FLOAT32", {"h_post": npu(3, 4, dtype=HALF)}),
            ("h_res dtype must be FLOAT32", {"h_res": npu(3, 4, 4, dtype=HALF)}),
            ("h_res shape must be [3, 4, 4]", {"h_res": npu(3, 4, 5)}),
        ]
    ),
    ("grad_y shape must be the same as x shape", post_backward(grad_y=npu(3, 4, 8, dtype=HALF))),
    ("x must not be empty", post_backward(**streams(lead=(0,)))),
    *(
        (message, lambda inputs=inputs: torch_npu.npu_mhc_pre(**inputs))
        for message, inputs in [
            ("x dtype must be FLOAT16 or BFLOAT16", gates(dtype=torch.float32)),
            ("x dim must be 3 or 4", gates(lead=())),
            ("x must not be empty", gates(lead=(0,))),
            ("n must be 4, 6 or 8", gates(n=2)),
            ("D must be a multiple of 16", gates(width=24)),
            ("at most 16384", gates(width=16400)),
            ("gamma dtype must be FLOAT32", gates() | {"gamma": npu(4, 16, dtype=HALF)}),
            ("bias must have shape (24,)", gates() | {"bias": npu(8)}),
        ]
    ),
    ("h_mix dtype must be FLOAT32", pre_backward(h_mix=npu(3, 24, dtype=HALF))),
    ("grad_x_post dtype must be FLOAT16", pre_backward(grad_x_post=npu(3, 4, 16))),
    ("x dtype must be FLOAT32", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 4, 4, dtype=HALF))),
    ("x dim must be 3 or 4", lambda: torch_npu.npu_mhc_sinkhorn(npu(4, 4))),
    ("n must be 4, 6 or 8", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 5, 5))),
    ("from 1 to 100", lambda: torch_npu.npu_mhc_sinkhorn(npu(3, 4, 4), num_iters=101)),
]
