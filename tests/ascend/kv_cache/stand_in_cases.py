"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch_npu

from tests.stand_in.tensors import half, ids, npu


def on_a_cache(page_size):
    arrays = half(1, 1, 4), half(2, page_size, 4), half(2, page_size, 4)
    where = {"block_table": ids(2, 1, 2).int(), "actual_seq_lengths": [1]}
    return torch_npu.npu_incre_flash_attention(*arrays, **where)


def decoding(n):
    """The heads, the scale, the table and the lengths of `n` sequences."""
    return [1, 1, 0.5, ids(2, n, 2).int(), (1 + ids(32, n)).int().cpu()]


def gathering(n):
    return [half(2, 16, 1, 4), -half(2, 16, 1, 4), ids(2, 1, 2).int(), ids(1, 1).int() + n]


PADDED = {
    "paged": lambda n: (
        "_npu_paged_attention",
        [half(n, 1, 4), half(2, 16, 1, 4), half(2, 16, 1, 3), *decoding(n), half(n, 1, 3)],
        {},
    ),
    "latent": lambda n: (
        "_npu_paged_attention_mla",
        [half(n, 1, 4), half(2, 16, 1, 4), *decoding(n), 3, half(n, 1, 3)],
        {},
    ),
    "gather": lambda n: (
        "npu_gather_pa_kv_cache",
        [*gathering(n), half(n, 1, 4), half(n, 1, 4)],
        {},
    ),
    "load": lambda n: (
        "npu_paged_cache_load",
        gathering(n),
        {"key": half(n, 1, 4), "value": half(n, 1, 4)},
    ),
    "infer on 4 bits, with scales by token": lambda n: (
        "npu_fused_infer_attention_score",
        [half(2, 1, 8), ids(2**31, 2, n, 1).int(), ids(2**31, 2, n, 1).int()],
        dict.fromkeys(["key_antiquant_scale", "value_antiquant_scale"], npu(2, 16) / 8)
        | {"key_antiquant_mode": 1, "value_antiquant_mode": 1},
    ),
    "infer on more sequences": lambda n: (
        "npu_fused_infer_attention_score",
        [half(n, 1, 4), half(2, 16, 4), half(2, 16, 4)],
        {"input_layout": "TND", "block_table": ids(2, n, 2).int()}
        | {"actual_seq_lengths": [*range(1, n + 1)], "actual_seq_lengths_kv": [n] * n},
    ),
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
    "latent decoding of more sequences": lambda n: (
        "npu_fused_infer_attention_score_v2",
        [half(n, 2, 1, 4), half(2, 1, 16, 4), half(2, 1, 16, 4)],
        {"query_rope": half(n, 2, 1, 2), "key_rope": half(2, 1, 16, 2)}
        | {"input_layout": "BNSD_NBSD", "num_query_heads": 2, "num_key_value_heads": 1}
        | {"block_table": ids(2, n, 2).int(), "actual_seq_kvlen": [*range(18, 18 + n)]}
        | {"return_softmax_lse": True},
    ),
    "more sequences of several queries, with one length for all keys": lambda n: (
        "npu_fused_infer_attention_score",
        [half(n, 3, 4), half(2, 16, 4), half(2, 16, 4)],
        {"block_table": ids(2, n, 2).int(), "actual_seq_lengths_kv": [20]}
        | {"actual_seq_lengths": [1 + i % 3 for i in range(n + 1)]},
    ),
    "update": lambda n: (
        "npu_attention_update",
        [[npu(n), -npu(n)], [half(n, 3), -half(n, 3)], 1],
        {},
    ),
    "update with no lse": lambda n: ("npu_attention_update", [[npu(n)], [half(n, 3)], 0], {}),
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
