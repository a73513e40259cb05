"""MoE routing for the stand-in: the card's limits, and how a call is padded."""

from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Flat, Layout, Padding, Varying
from npujax._ascend.moe import permute as ascend
from npujax._ascend.moe import routing


def _copies_limit(per_token: Any) -> None:
    if per_token is not None and per_token.ndim == 2:
        card.require(per_token.shape[1] <= 512, "k must be at most 512", per_token.shape[1])


def _permute_limits(tokens: Any, indices: Any, **_: Any) -> None:
    """The floats are float16, bfloat16 or float32, the indices are int32 or int64, and `k` is at
    most 512.
    """
    card.floats(tokens=tokens)
    card.dtypes("int32", "int64", indices=indices)
    _copies_limit(indices)


def _unpermute_limits(permuted_tokens: Any, sorted_indices: Any, probs: Any, **_: Any) -> None:
    """The floats are float16, bfloat16 or float32, the indices are int32 or int64, and `k` is at
    most 512.
    """
    card.floats(permuted_tokens=permuted_tokens, probs=probs)
    card.dtypes("int32", "int64", sorted_indices=sorted_indices)
    _copies_limit(probs)


def _routing_limits(x: Any, expert_idx: Any, scale: Any, **_: Any) -> None:
    """`x` is float16, bfloat16, float32 or int8, `expert_idx` is int32, and `scale` is float32."""
    if x.element_size() > 1:  # The operator has its own error for float8.
        card.floats(x=x)
    card.dtypes("int32", expert_idx=expert_idx)
    card.dtypes("float32", scale=scale)


_LAST = 2**31 - 1  # An expert that sorts last, and a position that adds nothing.


def _permute_padding(indices: Any, num_out_tokens: int | None, **_: Any) -> Padding | None:
    if num_out_tokens and num_out_tokens < indices.numel():
        return None
    tokens = Varying(indices.shape[:1])
    copies = (Flat(1, tokens, indices.shape[1] if indices.ndim == 2 else 1),)
    layouts = {"tokens": (tokens,), "indices": (tokens,)}
    results = {"permuted": copies, "sorted_indices": copies}
    return Padding(layouts, results, {"indices": _LAST}, {"num_out_tokens": None})


def _unpermute_padding(
    permuted_tokens: Any, sorted_indices: Any, probs: Any, **_: Any
) -> Padding | None:
    if probs is not None and probs.ndim != 2:
        return None
    tokens = Varying((sorted_indices if probs is None else probs).shape[:1])
    layouts: dict[str, Layout] = {
        "permuted_tokens": (Varying(permuted_tokens.shape[:1]),),
        "sorted_indices": (Flat(1, tokens, 1 if probs is None else probs.shape[1]),),
        "probs": (tokens,),
    }
    return Padding(
        layouts, {"tokens": (tokens,)}, {"sorted_indices": _LAST}, {"restore_shape": None}
    )


def _unsaved_without_probs(probs: Any, **_: Any) -> list[str]:
    return ["permuted_tokens"] if probs is None else []


OPERATORS = [
    card.Operator(
        ascend.npu_moe_token_permute,
        "Tensor permuted, Tensor sorted_indices",
        limits=_permute_limits,
        padding=_permute_padding,
    ),
    card.Operator(
        ascend.npu_moe_token_unpermute,
        "Tensor tokens",
        types={"restore_shape": "int[]?"},
        limits=_unpermute_limits,
        unsaved=_unsaved_without_probs,
        padding=_unpermute_padding,
    ),
    card.Operator(
        routing.npu_moe_init_routing_v2,
        "Tensor rows, Tensor row_idx, Tensor counts, Tensor row_scale",
        types={"x_dtype": "int?"},
        differentiable=0,
        limits=_routing_limits,
    ),
]
