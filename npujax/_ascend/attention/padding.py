"""How fused attention is padded. It is told the true lengths, and does no work past them."""

import math
from typing import Any

from npujax._ascend.attention.arguments import TrueSizes
from npujax._ascend.common.padding import Layout, Padding, Varying

_PER_QUERY = "query", "query_rope", "dy", "attention_in"
_PER_KEY = "key", "value", "key_rope"
# With these statistics, a row that only pads the batch gives every key a weight of 0.
_FILLS = {"softmax_max": 1e30, "softmax_sum": 1}

_LayoutsAndChanges = tuple[dict[str, Layout], dict[str, Any]]


def padding(
    query: Any,
    key: Any,
    input_layout: str,
    atten_mask: Any,
    sparse_mode: int,
    dropout_mask: Any,
    actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None,
) -> Padding | None:
    name = input_layout.upper()
    if not query.ndim == key.ndim == len(name):
        return None
    full_mask = atten_mask if sparse_mode < 2 else None  # The compressed one has one size.
    if name == "TND":
        found = _packed(query, key, full_mask, actual_seq_qlen, actual_seq_kvlen)
    else:
        found = None if actual_seq_qlen else _dense(name, query, key, full_mask)
    if found is None:
        return None
    layouts, changes = found
    if dropout_mask is not None:
        layouts["dropout_mask"] = (Varying(dropout_mask.shape[:1]),)
    # A forward result has the name by which the backward operator takes it.
    results = layouts | {f"d{name}": layout for name, layout in layouts.items()}
    return Padding(layouts, results, _FILLS, changes)


def _dense(name: str, query: Any, key: Any, mask: Any) -> _LayoutsAndChanges | None:
    if "S" not in name or "B" not in name:
        return None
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
    layouts["pse"] = logits
    if mask is not None:
        layouts["atten_mask"] = logits[2:] if mask.ndim == 2 else logits
    return layouts, {"true_sizes": sizes}


def _packed(
    query: Any, key: Any, mask: Any, query_ends: list[int] | None, key_ends: list[int] | None
) -> _LayoutsAndChanges | None:
    # Padding must not make room for what does not fit.
    if not query_ends or not key_ends or len(query_ends) != len(key_ends):
        return None
    if max(query_ends) != query.shape[0] or max(key_ends) > key.shape[0]:
        return None
    layouts: dict[str, Layout] = dict.fromkeys((*_PER_QUERY, *_FILLS), (Varying(query.shape[:1]),))
    layouts |= dict.fromkeys(_PER_KEY, (Varying(key.shape[:1]),))
    if mask is not None:
        longest = map(_longest, (query_ends, key_ends))
        if mask.ndim != 2 or any(n > size for n, size in zip(longest, mask.shape, strict=True)):
            return None
        layouts["atten_mask"] = tuple(Varying([size]) for size in mask.shape)
    # Trailing zeros are unused entries.
    unused = [0] * (16 ** math.ceil(math.log(len(query_ends) + 1, 16)) - len(query_ends))
    return layouts, {
        "actual_seq_qlen": [*query_ends, *unused],
        "actual_seq_kvlen": [*key_ends, *unused],
    }


def _longest(ends: list[int]) -> int:
    return max(end - start for start, end in zip([0, *ends], ends, strict=False))
