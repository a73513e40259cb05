"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch_npu

from tests.stand_in.tensors import HALF, half, ids, npu, rand

LIKE_PYTORCH = {
    "rotary_mul": (
        torch_npu.npu_rotary_mul,
        lambda x, cos, sin: x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin,
        [(2, 3, 4), (1, 3, 4), (1, 3, 4)],
    ),
}


def mrope(positions, **options):
    tokens = positions.shape[-1]
    return "npu_mrope", [positions, npu(tokens, 16), npu(tokens, 8), npu(5, 6), 8], options


def angles(tokens):
    return [half(tokens, 1, 1, 64, seed=seed) for seed in (1, 2)]


PADDED = {
    "in place": lambda n: (
        "_npu_rotary_embedding",
        [ids(5, n), half(n, 12)[:, :8], half(n, 4), 4, half(5, 4), True],
        {},
    ),
    "interleave": lambda n: ("npu_interleave_rope", [half(n, 2, 1, 64), *angles(n)], {}),
    "latent cache": lambda n: (
        "npu_kv_rmsnorm_rope_cache",
        [
            half(n, 1, 1, 576),
            half(512),
            *angles(n),
            1 + torch.arange(n).npu(),
            half(1, 16, 1, 64),
            half(1, 16, 1, 512),
        ],
        {"cache_mode": "PA", "is_output_kv": True},
    ),
    "rotary": lambda n: (
        "npu_rotary_mul",
        [rand(2, 3, n, 4), rand(2, 1, n, 4), rand(2, 1, n, 4)],
        {},
    ),
    "mrope": lambda n: mrope(ids(5, n)),
    "mrope in sections": lambda n: mrope(ids(5, 3, n), mrope_section=[1, 1, 1]),
}


REFUSED = [
    ("dim must be 3 or 4", lambda: torch_npu.npu_rotary_mul(*[npu(2, 2)] * 3)),
    ("below 896", lambda: torch_npu.npu_rotary_mul(*[npu(1, 1, 896)] * 3)),
    (
        "The rotary_mode of npu_rotary_mul should be",
        lambda: torch_npu.npu_rotary_mul(*[npu(1, 1, 2)] * 3, "other"),
    ),
    ("D must be 64", lambda: torch_npu.npu_interleave_rope(*[npu(1, 1, 1, 4, dtype=HALF)] * 3)),
    ("x dtype", lambda: torch_npu.npu_interleave_rope(*[npu(1, 1, 1, 64)] * 3)),
    ("rotary_mode", lambda: torch_npu.npu_mrope(*mrope(ids(5, 2))[1], rotary_mode="interleaved")),
]
