"""Fused attention under Ascend's signatures. `fusion.py` reads the arguments, by their names."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npujax._core import checks
from npujax._core.checks import Number
from npujax._core.out import Tensor, ascend_operator
from npujax._ops.attention import dropout, fusion


@ascend_operator
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    scale: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    """`(out, softmax_max, softmax_sum, softmax_out, seed, offset, numels)`.

    Four things are the reverse of `npujax.attention`. `scale` defaults to 1, true in `atten_mask`
    hides, `pse` is added before scaling, and `actual_seq_*` are cumulative ends. Without an
    `atten_mask` every key is seen, whatever `sparse_mode` is.
    """
    return fusion.forward(locals())


@ascend_operator
def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2147483647,
    next_tockens: int = 2147483647,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Any, ...]:
    """`(dq, dk, dv, dpse, dsink)`, from `softmax_max`, `softmax_sum` and `attention_in`.

    Those three are required. They may come from more keys than these, as in ring attention.
    """
    dq, dk, dv, dpse, _, _, dsink = fusion.backward(locals())
    return dq, dk, dv, dpse, _or_empty(dsink)


@ascend_operator
def npu_fusion_attention_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    inner_precise: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: None = None,
    kv_start_idx: None = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    """`npu_fusion_attention`, with ropes that are joined to each head of `query` and `key`.

    `pse_type=0` adds `pse` after scaling.
    """
    return fusion.forward(locals())


@ascend_operator
def npu_fusion_attention_grad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    scale_value: Number = 1.0,
    keep_prob: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 2147483647,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    pse_type: int = 1,
    q_start_idx: None = None,
    kv_start_idx: None = None,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Any, ...]:
    """`(dq, dk, dv, dpse, dq_rope, dk_rope, dsink)`: see `npu_fusion_attention_grad`."""
    *gradients, dsink = fusion.backward(locals())
    return *gradients, _or_empty(dsink)


def _or_empty(dsink: jax.Array | None) -> jax.Array:
    return jnp.zeros(0, jnp.float32) if dsink is None else dsink


@ascend_operator
def _npu_dropout_gen_mask(
    self: Tensor,
    size: Sequence[int],
    p: float,
    seed: int,
    offset: int,
    *,
    parallel: bool | None = True,
    sync: bool | None = None,
) -> jax.Array:
    """The first `prod(size)` bits of attention's dropout stream for `keep_prob = 1 - p`.

    They are uint8, lowest bit first and 1 for keep, padded with zeros to a multiple of 16 bytes.
    """
    sizes = checks.integers("size", size)
    checks.rank("size", sizes, "rank")
    count = math.prod(checks.whole("size", one, least=0) for one in sizes)
    if count > 2**32:
        raise ValueError(f"size must hold at most 2^32 values, got {count}")
    p = checks.static_number("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, got {p}")
    seed = checks.whole("seed", seed, most=2**64 - 1)
    key = dropout.key_from_seed(seed, checks.whole("offset", offset, most=2**64 - 1))
    return _packed_bits(dropout.stream(1 - p, np.dtype(np.float32), key=key), count)


@partial(jax.jit, static_argnums=1)
def _packed_bits(stream: dropout.Stream, count: int) -> jax.Array:
    bits = jnp.packbits(dropout.is_kept(stream, jax.lax.iota(jnp.uint32, count)), bitorder="little")
    return jnp.pad(bits, (0, -len(bits) % 16))
