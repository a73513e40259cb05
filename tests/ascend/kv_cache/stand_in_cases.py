"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import HALF, ids, npu


def half(*shape):
    return npu(*shape, dtype=HALF)


def on_a_cache(page_size):
    arrays = half(1, 1, 4), half(2, page_size, 4), half(2, page_size, 4)
    where = {"block_table": ids(2, 1, 2).int(), "actual_seq_lengths": [1]}
    return torch_npu.npu_incre_flash_attention(*arrays, **where)


PADDED = {
    "infer": lambda n: (
        "npu_fused_infer_attention_score",
        [half(n, 2, 4), half(n + 1, 2, 4), half(n + 1, 2, 3)],
        {"input_layout": "TND_NTD", "num_heads": 2, "softmax_lse_flag": True}
        | {"actual_seq_lengths": [2, n], "actual_seq_lengths_kv": [3, n + 1]},
    ),
    "infer on a cache": lambda n: (
        "npu_fused_infer_attention_score_v2",
        [half(n, 1, 4), half(2, 16, 4), half(2, 16, 4)],
        {"input_layout": "TND", "block_table": ids(2, 2, 2).int()}
        | {"actual_seq_qlen": [2, n], "actual_seq_kvlen": [20, n]},
    ),
    "prompt": lambda n: (
        "npu_prompt_flash_attention",
        [half(2, 3, 4), half(2, n, 4), half(2, n, 4)],
        {},
    ),
    "incre": lambda n: (
        "npu_incre_flash_attention",
        [half(2, 1, 1, 4), half(2, 1, n, 4), half(2, 1, n, 4)],
        {"input_layout": "BNSD", "actual_seq_lengths": [n, 2]},
    ),
    "incre with a mask and a bias": lambda n: (
        "npu_incre_flash_attention",
        [half(2, 1, 1, 4), half(2, 1, n, 4), half(2, 1, n, 4)],
        {"input_layout": "BNSD", "atten_mask": half(2, 1, 1, n) > 0.5}
        | {"pse_shift": half(1, 1, 1, n + 1)},
    ),
    "infer with a mask and a growing table": lambda n: (
        "npu_fused_infer_attention_score",
        [half(2, 1, 4), half(3, 16, 4), half(3, 16, 4)],
        {"block_table": ids(3, 2, n).int(), "actual_seq_lengths_kv": [16 * n, 3]}
        | {"atten_mask": half(2, 16 * n) > 0.5},
    ),
}
REFUSED = [
    ("query dtype", lambda: torch_npu.npu_prompt_flash_attention(*[npu(1, 2, 4)] * 3)),
    ("D must be at most 512", lambda: torch_npu.npu_prompt_flash_attention(*[half(1, 1, 513)] * 3)),
    ("a page must have a multiple of 16 rows", lambda: on_a_cache(8)),
]
