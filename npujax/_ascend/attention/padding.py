"""How fused attention is padded. It is told the true lengths, and does no work past them."""

import math
from typing import Any

from npujax._ascend.attention.arguments import TrueSizes
from npujax._ascend.common.padding import Layout, Padding, Varying

_PER_QUERY = "query", "query_rope", "dy", "attention_in"
_PER_KEY = "key", "value", "key_rope"
# With these statistics, a row that only pads the batch gives every key a weight of 0.
_FILLS = {"softmax_max": 1e30, "softmax_sum": 1}


def padding(**given: Any) -> Padding | None:
    name, query, key = given["input_layout"].upper(), given["query"], given["key"]
    if not query.ndim == key.ndim == len(name):
        return None
    found = _packed(given) if name == "TND" else _dense(name, given)
    if found is None:
        return None
    layouts, changes = found
    if given["sparse_mode"] >= 2:  # The compressed mask has one size.
        layouts.pop("atten_mask", None)
    if given.get("dropout_mask") is not None:
        layouts["dropout_mask"] = (Varying(given["dropout_mask"].shape[:1]),)
    # A forward result has the name by which the backward operator takes it.
    results = layouts | {f"d{name}": layout for name, layout in layouts.items()}
    return Padding(layouts, results, _FILLS, changes)


def _dense(name: str, given: dict[str, Any]) -> tuple[dict[str, Layout], dict[str, Any]] | None:
    if given["actual_seq_qlen"] or "S" not in name or "B" not in name:
        return None
    query, key, mask = given["query"], given["key"], given["atten_mask"]
    batch_axis, token_axis = name.index("B"), name.index("S")
    sizes = TrueSizes(query.shape[batch_axis], query.shape[token_axis], key.shape[token_axis])
    batch, queries = Varying([sizes.batch], least=1), Varying([sizes.queries])
    keys = Varying([sizes.keys])

    def with_tokens(tokens: Varying) -> Layout:
        return tuple({"B": batch, "S": tokens}.get(letter) for letter in name)

    logits = batch, None, queries, keys
    layouts = dict.fromkeys(_PER_QUERY, with_tokens(queries))
    layouts |= dict.fromkeys(_PER_KEY, with_tokens(keys))
    layouts |= dict.fromkeys(_FILLS, logits[:3])
    is_matrix = mask is not None and mask.ndim == 2
    layouts |= {"pse": logits, "atten_mask": logits[2:] if is_matrix else logits}
    return layouts, {"true_sizes": sizes}


def _packed(given: dict[str, Any]) -> tuple[dict[str, Layout], dict[str, Any]] | None:
    query, key, mask = given["query"], given["key"], given["atten_mask"]
    all_ends = {name: given[name] for name in ("actual_seq_qlen", "actual_seq_kvlen")}
    query_ends, key_ends = all_ends.values()
    # Padding must not make room for what does not fit.
    if not query_ends or not key_ends or len(query_ends) != len(key_ends):
        return None
    if max(query_ends) != query.shape[0] or max(key_ends) > key.shape[0]:
        return None
    layouts: dict[str, Layout] = dict.fromkeys((*_PER_QUERY, *_FILLS), (Varying(query.shape[:1]),))
    layouts |= dict.fromkeys(_PER_KEY, (Varying(key.shape[:1]),))
    if mask is not None and given["sparse_mode"] < 2:
        longest = map(_longest, (query_ends, key_ends))
        if mask.ndim != 2 or any(n > size for n, size in zip(longest, mask.shape, strict=True)):
            return None
        layouts["atten_mask"] = tuple(Varying([size]) for size in mask.shape)
    # Trailing zeros are unused entries.
    unused = [0] * (16 ** math.ceil(math.log(len(query_ends) + 1, 16)) - len(query_ends))
    return layouts, {name: [*ends, *unused] for name, ends in all_ends.items()}


def _longest(ends: list[int]) -> int:
    return max(end - start for start, end in zip([0, *ends], ends, strict=False))
