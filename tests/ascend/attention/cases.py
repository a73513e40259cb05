import numpy as np

from npujax import compat, reference
from tests.case import Case
from tests.helpers import f64


def kept(shape, keep_prob, seed, offset):
    bits = compat._npu_dropout_gen_mask(None, shape, 1 - keep_prob, seed, offset)
    return np.unpackbits(bits, count=np.prod(shape), bitorder="little").reshape(shape)


def logits_and_values(given):
    """From a call's arguments, in BSND: the `[B, N, Sq, Sk]` logits, and `[B, Sk, N, D]` arrays."""
    query, key, value = (f64(given[name]) for name in ("query", "key", "value"))
    key, value = (np.repeat(a, query.shape[2] // a.shape[2], 2) for a in (key, value))
    scale = given.get("scale", given.get("scale_value"))
    pse = 0 if given["pse"] is None else f64(given["pse"])
    products = np.einsum("bqhd,bkhd->bhqk", query, key)
    logits = scale * (products + pse) if given.get("pse_type", 1) else scale * products + pse
    keep = kept(logits.shape, given["keep_prob"], int(given["seed"]), int(given["offset"]))
    return logits, keep / given["keep_prob"], scale, key, value


def forward(**given):
    logits, kept_share, _, _, value = logits_and_values(given)
    sink = -np.inf if given["sink"] is None else f64(given["sink"])[:, None, None]
    largest = np.maximum(logits.max(-1, keepdims=True), sink)
    total = np.exp(logits - largest).sum(-1, keepdims=True) + np.exp(sink - largest)
    out = np.einsum("bhqk,bkhd->bqhd", np.exp(logits - largest) / total * kept_share, value)
    return out, largest.repeat(8, -1), total.repeat(8, -1), np.zeros(0), None, None, None


def backward(**given):
    logits, kept_share, scale, key, value = logits_and_values(given)
    largest, total = (f64(given[name])[..., :1] for name in ("softmax_max", "softmax_sum"))
    dy, weights = f64(given["dy"]), np.exp(logits - largest) / total
    mean = np.einsum("bqhd,bqhd->bhq", dy, f64(given["attention_in"]))[..., None]
    dlogits = weights * (kept_share * np.einsum("bqhd,bkhd->bhqk", dy, value) - mean)

    def of_key_heads(weights, per_query):
        sums = np.einsum("bhqk,bqhd->bkhd", weights, per_query)
        return sums.reshape(*given["key"].shape[:3], -1, sums.shape[-1]).sum(3)

    dq = scale * np.einsum("bhqk,bkhd->bqhd", dlogits, key)
    dk = scale * of_key_heads(dlogits, f64(given["query"]))
    dv, dpse, dsink = of_key_heads(weights * kept_share, dy), None, np.zeros(0)
    if given["pse"] is not None:
        shared = tuple(axis for axis in (0, 2) if given["pse"].shape[axis] == 1)
        dpse = dlogits.sum(shared, keepdims=True) * (scale if given.get("pse_type", 1) else 1)
    if given["sink"] is not None:
        dsink = -(np.exp(f64(given["sink"])[:, None, None] - largest) / total * mean).sum((0, 2, 3))
    return (
        (dq, dk, dv, dpse, None, None, dsink) if "pse_type" in given else (dq, dk, dv, dpse, dsink)
    )


def gen_mask(size, p, **_):
    """The bits are random, and `test_fusion.py` checks them."""
    return None


# The batch stands for the tokens in `attention`: it is what can be split.
BATCHED = {"query": "t,4,2,3", "key": "t,5,1,3", "value": "t,5,1,2", "sink": "2"}
FORWARD = BATCHED | {"pse": "1,2,4,5"}
SAVED = {"dy": "t,4,2,2", "attention_in": "t,4,2,2"}
BACKWARD = FORWARD | SAVED | {"softmax_max": "t,2,4,8", "softmax_sum": "t,2,4,8"}
OPTIONS = {"head_num": 2, "input_layout": "BSND", "keep_prob": 0.75, "seed": 3}


def npu_scaled_masked_softmax(x, mask, scale, fixed_triu_mask):
    shown = None if fixed_triu_mask else ~mask
    return reference.scaled_masked_softmax(x, shown, scale=scale, is_causal=fixed_triu_mask)


ROW = {"x": "t,4,4"}, {"scale": 0.5}, {"mask": np.array([True, False, True, True])}


ASCEND = [
    Case(compat.npu_fusion_attention, forward, FORWARD, {"scale": 0.5}, OPTIONS),
    Case(
        compat.npu_fusion_attention_v2, forward, FORWARD, {"scale": 0.5}, OPTIONS | {"pse_type": 0}
    ),
    Case(
        compat.npu_fusion_attention_grad,
        backward,
        BACKWARD,
        {"scale_value": 0.5},
        OPTIONS,
        positive=("softmax_sum",),
    ),
    Case(
        compat.npu_fusion_attention_grad_v2,
        backward,
        BACKWARD,
        {"scale_value": 0.5},
        OPTIONS,
        positive=("softmax_sum",),
    ),
    Case(
        compat._npu_dropout_gen_mask,
        gen_mask,
        {"self": "t"},
        options={"size": (2, 3), "p": 0.25, "seed": 1, "offset": 0},
    ),
    Case(compat.npu_scaled_masked_softmax, npu_scaled_masked_softmax, *ROW),
]
