"""The rotary embeddings of inference for the stand-in: the card's limits, and padding."""

from collections.abc import Iterator
from typing import Any

from npujax._ascend.common import card
from npujax._ascend.common.padding import Layout, Padding, Varying
from npujax._ascend.rotary import positions as ascend


def _mrope_limits(query: Any, **_: Any) -> None:
    """The tensors are float16, bfloat16 or float32."""
    card.floats(query=query)


def _mrope_padding(positions: Any, query: Any, **_: Any) -> Padding:
    tokens = Varying(query.shape[:1])
    rows: dict[str, Layout] = {"query": (tokens,), "key": (tokens,)}
    return Padding(rows | {"positions": (None, tokens)[-positions.ndim :]}, rows)


def _apply_limits(query: Any, **_: Any) -> None:
    """The tensors are float16, bfloat16 or float32. Before the 950 it warns unless the mode is
    "half", the layout is `BSND` or `TND`, and `D` is 64 or 128.
    """
    card.floats(query=query)


def _apply_needs_950(query: Any, layout: str, rotary_mode: str, **_: Any) -> Iterator[str]:
    if rotary_mode == "interleave":
        yield "rotary_mode='interleave'"
    if layout in ("SBND", "BNSD"):
        yield f"layout={layout!r}"
    if query.ndim > 0 and query.shape[-1] not in (64, 128):
        yield "a D other than 64 or 128"


def _interleave_limits(x: Any, cos: Any, sin: Any) -> None:
    """The tensors are all float16 or all bfloat16, and `D` is 64."""
    card.halves(x=x, cos=cos, sin=sin)
    card.ranks(4, x=x)
    card.require(x.shape[3] == 64, "D must be 64", x.shape[3])


def _latent_limits(kv: Any, gamma: Any, cos: Any, sin: Any, index: Any, **_: Any) -> None:
    """The floats are all float16 or all bfloat16, `index` is int64, `C` is 512 and `R` is 64."""
    card.halves(kv=kv, gamma=gamma, cos=cos, sin=sin)
    card.dtypes("int64", index=index)
    card.shape("gamma", gamma, 512)
    card.ranks(4, cos=cos)
    card.require(cos.shape[3] == 64, "R must be 64", cos.shape[3])


OPERATORS = [
    card.Operator(
        ascend.npu_mrope,
        "Tensor query, Tensor key",
        differentiable=0,
        limits=_mrope_limits,
        padding=_mrope_padding,
    ),
    card.Operator(
        ascend.npu_apply_rotary_pos_emb,
        differentiable=0,
        limits=_apply_limits,
        needs_950=_apply_needs_950,
    ),
    card.Operator(
        ascend.npu_interleave_rope, "Tensor y", differentiable=0, limits=_interleave_limits
    ),
    card.Operator(
        ascend.npu_kv_rmsnorm_rope_cache,
        "Tensor k_rope, Tensor c_kv",
        differentiable=0,
        limits=_latent_limits,
        computes=ascend.latent_results,
    ),
]
