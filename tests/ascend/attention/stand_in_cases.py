"""This family's rows for the stand-in's tests. `tests/stand_in/table.py` describes the tables."""

import torch
import torch.nn.functional as F
import torch_npu

from tests.stand_in.tensors import HALF, flags, ids, npu, rand

TRIANGLE = torch.ones(2048, 2048, dtype=bool).triu(1).npu()
ENDS = {"actual_seq_qlen": (2, 5), "actual_seq_kvlen": list(torch.tensor([2, 5]))}


def causal_attention(query, key, value, pse, sink):
    logits = 0.5 * (query @ key.mT + pse)
    logits = logits.masked_fill(torch.ones(5, 5, dtype=bool).triu(1), -torch.inf)
    logits = torch.cat([logits, sink[:, None, None].expand(2, 3, 5, 1)], -1)
    return logits.softmax(-1)[..., :-1] @ value


def packed_attention(query, key, value):
    parts = zip(*(a.transpose(0, 1).split([2, 3], 1) for a in (query, key, value)), strict=True)
    return torch.cat([F.scaled_dot_product_attention(*p, scale=1) for p in parts], 1).transpose(
        0, 1
    )


def attention(layout, queries, keys, batch=3, backward=False, v2=False, **options):
    def shape(tokens, heads):
        sizes = {"B": batch, "S": tokens, "T": tokens, "N": heads, "D": 4, "H": 4 * heads}
        return [sizes[letter] for letter in layout]

    arrays = rand(*shape(queries, 4)), rand(*shape(keys, 2)), rand(*shape(keys, 2))
    if v2:
        options |= {"query_rope": rand(*shape(queries, 4)), "key_rope": rand(*shape(keys, 2))}
    suffix = "_v2" if v2 else ""
    if not backward:
        return f"npu_fusion_attention{suffix}", [*arrays, 4, layout], options
    out, largest, total, *_ = getattr(torch_npu, f"npu_fusion_attention{suffix}")(
        *arrays, 4, layout, **options
    )
    options |= {"attention_in": out.detach(), "softmax_max": largest, "softmax_sum": total}
    inputs = [array.detach() for array in arrays]
    options = {k: v.detach() if torch.is_tensor(v) else v for k, v in options.items()}
    return f"npu_fusion_attention_grad{suffix}", [*inputs, out.detach().sin(), 4, layout], options


def packed(n, **options):
    ends = [*range(2, n, 5), n]
    return attention("TND", n, n, actual_seq_qlen=ends, actual_seq_kvlen=ends, **options)


def attend(width=4, value_width=4, heads=1, **options):
    query, value = npu(1, 2, heads, width), npu(1, 2, heads, value_width)
    return torch_npu.npu_fusion_attention(query, query, value, heads, "BSND", **options)


OUT_OF_SCOPE = [
    ("sparse_mode", lambda: attend(sparse_mode=6)),
    ("prefix", lambda: attend(prefix=(1,))),
    ("npu_fusion_attention_v3", lambda: torch_npu.npu_fusion_attention_v3()),
]

HIDDEN = torch.arange(32) % 3 == 0


LIKE_PYTORCH = {
    "attention": (
        lambda q, k, v, pse, sink: torch_npu.npu_fusion_attention(
            q, k, v, 3, "BNSD", pse, None, TRIANGLE, 0.5, sparse_mode=2, sink=sink
        ),
        causal_attention,
        [(2, 3, 5, 4), (2, 1, 5, 4), (2, 1, 5, 2), (1, 3, 5, 5), (3,)],
    ),
    "packed attention": (
        lambda *qkv: torch_npu.npu_fusion_attention_v2(*qkv, 2, "TND", **ENDS),
        packed_attention,
        [(5, 2, 4)] * 3,
    ),
    "softmax": (
        lambda x: torch_npu.npu_scaled_masked_softmax(x, HIDDEN.npu(), 2),
        lambda x: (2 * x).masked_fill(HIDDEN, -10000).softmax(-1),
        [(1, 1, 2, 32)],
    ),
}


PADDED = {
    "dropout": lambda n: attention(
        "BSND", n, n + 3, keep_prob=0.5, atten_mask=TRIANGLE, sparse_mode=3
    ),
    "stored dropout": lambda n: attention(
        "SBH", n, n, keep_prob=0.5, dropout_mask=ids(256, 128 + n).byte().repeat(6)
    ),
    "bias and sink": lambda n: attention(
        "BNSD", n, n, n - 8, pse=rand(1, 4, n, n), sink=rand(4), atten_mask=flags(n, n)
    ),
    "ropes": lambda n: attention("BSH", 1, n, v2=True, atten_mask=flags(3, 1, 1, n)),
    "packed": lambda n: packed(n, keep_prob=0.5, atten_mask=TRIANGLE, sparse_mode=2),
    "packed with a mask": lambda n: packed(n, atten_mask=flags(n, n)),
    "attention_grad": lambda n: attention(
        "BSND", n, n, backward=True, v2=True, pse=rand(3, 4, 1, n), sink=rand(4)
    ),
    "packed attention_grad": lambda n: packed(n, backward=True, keep_prob=0.5, seed=7),
    "softmax": lambda n: (
        "npu_scaled_masked_softmax",
        [rand(2, 2, n, n + 32), flags(n, 1).expand(n, n + 32), -2],
        {},
    ),
    "causal softmax": lambda n: (
        "npu_scaled_masked_softmax",
        [rand(1, 2, n + 32, n + 32) - 1e4, flags(1), 1, True],
        {},
    ),
}


REFUSED = [
    ("at most 768", lambda: attend(769)),
    ("Dv must be at most D", lambda: attend(4, 5)),
    ("at most 256", lambda: attend(heads=257)),
    ("pse dtype", lambda: attend(pse=npu(1, 1, 2, 2, dtype=HALF))),
    ("sink dtype", lambda: attend(sink=npu(1, dtype=HALF))),
    ("above the diagonal", lambda: attend(atten_mask=~TRIANGLE, sparse_mode=3)),
    ("32 to 4096", lambda: torch_npu.npu_scaled_masked_softmax(npu(1, 1, 1, 31), HIDDEN[1:].npu())),
]
