"""Fused attention for the stand-in: the card's limits, and its gradients."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from npujax._ascend.attention import fusion, operators
from npujax._ascend.attention.arguments import FusionArguments
from npujax._ascend.attention.layout import layout_of
from npujax._ascend.attention.padding import padding
from npujax._ascend.common import card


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
    **_: Any,
) -> None:
    """`query` is float16, bfloat16 or float32, `pse` has that dtype, and `sink` is float32. `Dv <=
    D <= 768`, with at most 256 heads. A compressed mask is true above the diagonal and nowhere
    else.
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
    """One of another shape is left for the operator to refuse."""
    if mask.squeeze().shape == fusion.COMPRESSED_MASK:
        is_triangle = np.array_equal(mask.squeeze().bool().numpy(), _triangle())
        rule = "a compressed atten_mask must be true above the diagonal, and only there"
        card.require(is_triangle, rule, "another")


def _gradients(grad: Any, **saved: Any) -> dict[str, Any]:
    return fusion.gradients(FusionArguments.from_names({**saved, "dy": grad}))._asdict()


def _draws(keep_prob: float, seed: int, dropout_mask: Any, **_: Any) -> bool:
    return keep_prob < 1 and seed == 0 and dropout_mask is None


def _differences(keep_prob: float, seed: int, dropout_mask: Any, **_: Any) -> Iterator[str]:
    if keep_prob < 1 and dropout_mask is None and not isinstance(seed, card.DrawnSeed):
        yield "without a dropout_mask a card ignores attention's seed, and draws a new one"


def _by_names(f: Callable[[FusionArguments], Any], /, **named: Any) -> Any:
    return f(FusionArguments.from_names(named))


_operator = partial(
    card.Operator,
    types=dict.fromkeys(["prefix", "q_start_idx", "kv_start_idx"], "int[]?"),
    differentiable=1,
    limits=_limits,
    padding=padding,
    check=partial(_by_names, fusion.check),
)
_forward = partial(
    _operator,
    results="Tensor attention_in, Tensor softmax_max, Tensor softmax_sum, Tensor softmax_in,"
    " SymInt seed, SymInt offset, SymInt numels",
    saved_results=("attention_in", "softmax_max", "softmax_sum"),
    gradients=_gradients,
    draws=_draws,
    differences=_differences,
    computes=partial(_by_names, fusion.forward),
)
OPERATORS = [
    _forward(operators.npu_fusion_attention),
    _forward(operators.npu_fusion_attention_v2),
    _operator(
        operators.npu_fusion_attention_grad,
        "Tensor dquery, Tensor dkey, Tensor dvalue, Tensor? dpse, Tensor dsink",
        computes=partial(_by_names, fusion.backward),
    ),
    _operator(
        operators.npu_fusion_attention_grad_v2,
        "Tensor dquery, Tensor dkey, Tensor dvalue, Tensor? dpse, Tensor? dquery_rope,"
        " Tensor? dkey_rope, Tensor dsink",
        computes=partial(_by_names, fusion.backward_v2),
    ),
    card.Operator(operators._npu_dropout_gen_mask, "Tensor mask"),
]
