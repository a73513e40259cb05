"""Fused attention for the stand-in: the card's limits, and its gradients."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from npujax._ascend.attention import fusion, operators
from npujax._ascend.attention.arguments import FusionArguments
from npujax._ascend.attention.layout import layout_of
from npujax._ascend.attention.padding import padding
from npujax._ascend.common import card
from npujax._ascend.common.description import (
    FIRST_RESULT_ONLY,
    Autograd,
    CardRules,
    Execution,
    Operator,
    Schema,
    adapted,
)


@cache
def _triangle() -> np.ndarray:
    return ~np.tri(*fusion.COMPRESSED_MASK, dtype=bool)


def _limits(
    query: Any,
    key: Any,
    value: Any,
    head_num: int,
    input_layout: str,
    pse: Any,
    sink: Any,
    atten_mask: Any,
    sparse_mode: int,
) -> None:
    """`query` is float16, bfloat16 or float32, `pse` has that dtype, and `sink` is float32. `Dv <=
    D <= 768`, with at most 256 heads. A compressed mask is true above the diagonal and nowhere
    else. The manual asks for `value` in the shape of `key`, which is not enforced.
    """
    card.floats(query=query)
    card.dtypes(card.dtype_name(query), pse=pse)
    card.dtypes("float32", sink=sink)
    layout = layout_of(input_layout, head_num, "", query=query, key=key, value=value)
    width = layout.standard_shape(query.shape, layout.heads)[-1]
    value_width = layout.standard_shape(value.shape, layout.key_heads)[-1]
    card.require(width <= 768, "D must be at most 768", width)
    card.require(value_width <= width, f"Dv must be at most D, {width}", value_width)
    card.require(head_num <= 256, "head_num must be at most 256", head_num)
    if sparse_mode in (2, 3, 4) and atten_mask is not None:
        require_triangle(atten_mask)


def require_triangle(mask: Any) -> None:
    """One of another shape is left for the operator to refuse.

    A model passes one mask to every layer at every step, and reading it takes longer than a small
    attention. So it is read again only after it has been written.
    """
    passed = card.checks_passed(mask)
    check = "triangle", mask.storage_offset(), mask.shape, mask.stride(), mask.dtype
    if check not in passed and mask.squeeze().shape == fusion.COMPRESSED_MASK:
        is_triangle = np.array_equal(mask.squeeze().bool().numpy(), _triangle())
        rule = "a compressed atten_mask must be true above the diagonal, and only there"
        card.require(is_triangle, rule, "another")
        passed.add(check)


def _gradients(grad: Any, **saved: Any) -> dict[str, Any]:
    return fusion.gradients(FusionArguments.from_names({**saved, "dy": grad}))._asdict()


def _draws(keep_prob: float, seed: int, dropout_mask: Any) -> bool:
    return keep_prob < 1 and seed == 0 and dropout_mask is None


def _differences(keep_prob: float, seed: int, dropout_mask: Any) -> Iterator[str]:
    if keep_prob < 1 and dropout_mask is None and not isinstance(seed, card.DrawnSeed):
        yield "without a dropout_mask a card ignores attention's seed, and draws a new one"


def _by_names(f: Callable[[FusionArguments], Any]) -> Callable[..., Any]:
    def of_all_arguments(**named: Any) -> Any:
        return f(FusionArguments.from_names(named))

    return of_all_arguments


def _forward_operator(function: Callable[..., Any], *lists: str) -> Operator:
    """`lists` names the arguments that are not implemented, and would be lists of integers."""
    saved, numbers = ("attention_in", "softmax_max", "softmax_sum"), ("seed", "offset", "numels")
    schema = Schema(
        [*saved, "softmax_in", *numbers],
        result_types=dict.fromkeys(numbers, "SymInt"),
        types=dict.fromkeys(lists, "int[]?"),
    )
    return Operator(
        function,
        schema,
        CardRules(_limits, differences=_differences),
        Execution(
            padding, check=_by_names(fusion.check), draws=_draws, computes=_by_names(fusion.forward)
        ),
        Autograd(differentiable=1, gradients=_gradients, saved_results=saved),
    )


def _backward_operator(
    function: Callable[..., Any], computes: Callable[..., Any], optional: list[str], *lists: str
) -> Operator:
    """`optional` names the gradients that may be None."""
    schema = Schema(
        ["dquery", "dkey", "dvalue", *optional, "dsink"],
        result_types=dict.fromkeys(optional, "Tensor?"),
        types=dict.fromkeys(lists, "int[]?"),
    )
    execution = Execution(
        adapted(padding, dropout_mask=None),
        check=_by_names(fusion.check),
        computes=_by_names(computes),
    )
    return Operator(function, schema, CardRules(_limits), execution, FIRST_RESULT_ONLY)


_V2_LISTS = "prefix", "q_start_idx", "kv_start_idx"
OPERATORS = [
    _forward_operator(operators.npu_fusion_attention, "prefix"),
    _forward_operator(operators.npu_fusion_attention_v2, *_V2_LISTS),
    _backward_operator(operators.npu_fusion_attention_grad, fusion.backward, ["dpse"], "prefix"),
    _backward_operator(
        operators.npu_fusion_attention_grad_v2,
        fusion.backward_v2,
        ["dpse", "dquery_rope", "dkey_rope"],
        *_V2_LISTS,
    ),
    Operator(operators._npu_dropout_gen_mask, Schema(["mask"])),
]
