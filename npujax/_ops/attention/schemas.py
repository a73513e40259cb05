"""Fused attention for the stand-in: its schemas, its gradients and the card's limits."""

from functools import cache, partial
from typing import Any

import numpy as np

from npujax._core import card
from npujax._ops.attention import fusion
from npujax._ops.attention.layout import layout_of
from npujax._ops.attention.padding import padding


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
    card.floats(query=query)
    card.dtypes(card.dtype_name(query), pse=pse)
    card.dtypes("float32", sink=sink)
    layout = layout_of(input_layout, head_num, "", query=query, key=key, value=value)
    width = layout.standard_shape(query.shape, layout.heads)[-1]
    value_width = layout.standard_shape(value.shape, layout.key_heads)[-1]
    card.require(width <= 768, "D must be at most 768", width)
    card.require(value_width <= width, f"Dv must be at most D, {width}", value_width)
    card.require(head_num <= 256, "head_num must be at most 256", head_num)
    if sparse_mode in (2, 3, 4) and getattr(atten_mask, "shape", None) == fusion.COMPRESSED_MASK:
        is_triangle = np.array_equal(atten_mask.bool().numpy(), _triangle())
        rule = "a compressed atten_mask must be true above the diagonal, and only there"
        card.require(is_triangle, rule, "another")


def _gradients(grad: Any, **saved: Any) -> dict[str, Any]:
    return fusion.backward({**saved, "dy": grad})._asdict()


def _draws(keep_prob: float, seed: int, dropout_mask: Any, **_: Any) -> bool:
    return keep_prob < 1 and seed == 0 and dropout_mask is None


_ARRAYS = "Tensor query, Tensor key, Tensor value"
_HEADS = "int head_num, str input_layout"
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_SAVED = (
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None,"
    " Tensor? attention_in=None"
)
_ROPES = "Tensor? query_rope=None, Tensor? key_rope=None"
_BAND_V1 = "float keep_prob=1.0, int pre_tockens=2147483647, int next_tockens=2147483647"
_BAND_V2 = _BAND_V1.replace("tockens", "tokens")
_MODES = (
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None,"
    " int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False"
)
_MODES_V2 = f"{_MODES}, int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None"
_SINK = "str softmax_layout='', Tensor? sink=None"
_SEED = "int seed=0, int offset=0"
_RESULTS = (
    "(Tensor attention_in, Tensor softmax_max, Tensor softmax_sum, Tensor softmax_in,"
    " SymInt, SymInt, SymInt)"
)

_backward = partial(card.Operator, limits=_limits, differentiable=1, check=fusion.check)
_forward = partial(_backward, gradients=_gradients, draws=_draws, padding=partial(padding, ()))
OPERATORS = [
    _forward(
        f"npu_fusion_attention({_ARRAYS}, {_HEADS}, {_MASKS}, float scale=1.0, {_BAND_V1},"
        f" int inner_precise=0, {_MODES}, {_SINK}, Tensor? dropout_mask=None, {_SEED})"
        f" -> {_RESULTS}"
    ),
    _forward(
        f"npu_fusion_attention_v2({_ARRAYS}, {_HEADS}, *, {_MASKS}, {_ROPES}, float scale=1.0,"
        f" {_BAND_V2}, int inner_precise=0, {_MODES_V2}, {_SINK}, Tensor? dropout_mask=None,"
        f" {_SEED}) -> {_RESULTS}"
    ),
    _backward(
        f"npu_fusion_attention_grad({_ARRAYS}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED},"
        f" float scale_value=1.0, {_BAND_V1}, int inner_precise=0, {_SEED}, int numels=0,"
        f" {_MODES}, {_SINK}) -> (Tensor, Tensor, Tensor, Tensor?, Tensor)",
        padding=partial(padding, ("query", "key", "value", "pse")),
    ),
    _backward(
        f"npu_fusion_attention_grad_v2({_ARRAYS}, Tensor dy, {_HEADS}, *, {_MASKS}, {_SAVED},"
        f" {_ROPES}, float scale_value=1.0, {_BAND_V2}, int inner_precise=0, {_SEED},"
        f" int numels=0, {_MODES_V2}, {_SINK})"
        " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor)",
        padding=partial(padding, fusion.Arrays._fields),
    ),
    card.Operator(
        "_npu_dropout_gen_mask(Tensor self, int[] size, float p, int seed, int offset, *,"
        " bool? parallel=True, bool? sync=None) -> Tensor"
    ),
]
